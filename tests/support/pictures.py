"""Drawn pictures, chats about them, tiny vision models, and a loopback host to fetch them from."""

import base64
import contextlib
import http.server
import io
import json
import shutil
import threading
import types
from pathlib import Path

import torch
import transformers
from PIL import Image, ImageDraw

from tests.support import models

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for p in m['content'] %}"
    "{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}{{ '\\n' }}{% endfor %}assistant:"
)


def draw(colour, shape="ellipse", size=(96, 64)):
    image = Image.new("RGB", size, "white")
    getattr(ImageDraw.Draw(image), shape)((8, 8, 56, 56), fill=colour)
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def address(picture):
    data = picture if isinstance(picture, bytes) else saved(picture)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def chat(*pictures, text="What is it?", count=6, **fields):
    """A picture is an image, its file's bytes, or an address."""
    urls = [picture if isinstance(picture, str) else address(picture) for picture in pictures]
    parts = [{"type": "image_url", "image_url": {"url": url}, "uuid": "same"} for url in urls]
    message = {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
    fixed = {"max_tokens": count, "temperature": 0, "return_token_ids": True}
    return {"messages": [message], **fixed, **fields}


def ids(answer):
    assert answer.status == 200, answer
    return [
        token for record in answer.records for token in record["choices"][0].get("token_ids", ())
    ]


def load(base, adapter=None):
    import peft

    model = transformers.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def reference(model, base, *pictures, text="What is it?", count=6):
    processor = transformers.AutoProcessor.from_pretrained(base)
    parts = [*({"type": "image"} for _ in pictures), {"type": "text", "text": text}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    images = {"images": [list(pictures)]} if pictures else {}
    inputs = processor(text=[prompt], **images, add_special_tokens=False, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def build_adapter(base, folder, spread=0.1):
    import peft

    torch.manual_seed(5)
    config = peft.LoraConfig(r=8, target_modules=r".*(text|language)_model.*\.(q|v)_proj")
    model = peft.get_peft_model(load(base), config)
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            weight.data.normal_(std=spread)
    model.save_pretrained(folder)
    return Path(folder)


def one_tile_smolvlm(folder):
    from huggingface_hub import snapshot_download

    source = snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    folder = Path(shutil.copytree(source, folder))
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "size": {"longest_edge": 512}}))
    return folder


def build(folder, family):
    """Build a two-layer LLaVA or Gemma 3, with its processor."""
    tokens = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=models.byte_tokenizer().backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<end>",
        extra_special_tokens=tokens,
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes.update(num_attention_heads=2, initializer_range=0.2)
    text = {**sizes, "vocab_size": 272, "num_key_value_heads": 2, "head_dim": 32}
    text.update(max_position_embeddings=512, bos_token_id=models.BOS, eos_token_id=models.EOS)
    parts = {"text_config": text, "vision_config": {**sizes, "image_size": 32, "patch_size": 8}}
    image_id = tokenizer.convert_tokens_to_ids("<image>")
    config = transformers.AutoConfig.for_model(
        family, **parts, image_token_index=image_id, mm_tokens_per_image=4
    )
    torch.manual_seed(1)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    size = {"height": 32, "width": 32}
    if family == "llava":
        pictures = transformers.CLIPImageProcessor(size=size, crop_size=size)
        options = {"patch_size": 8, "num_additional_image_tokens": 1}
        options.update(vision_feature_select_strategy="default")
        processor = transformers.LlavaProcessor(pictures, tokenizer, **options)
    else:
        pictures = transformers.Gemma3ImageProcessor(size=size)
        processor = transformers.Gemma3Processor(pictures, tokenizer, image_seq_length=4)
    processor.chat_template = TEMPLATE.replace("IMAGE", "<image>" if family == "llava" else "<boi>")
    processor.save_pretrained(folder)
    return Path(folder)


@contextlib.contextmanager
def hosting(files):
    """Serve {path: bytes} on loopback. A text is a redirect, and None never answers."""
    seen, closing = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, dict(self.headers)))
            content = files.get(self.path, 404)
            if content is None:
                return closing.wait()
            self.send_response({bytes: 200, str: 302, int: 404}[type(content)])
            self.send_header("Set-Cookie", "who=first")
            if isinstance(content, str):
                self.send_header("Location", content)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(content if isinstance(content, bytes) else b"")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        try:
            yield types.SimpleNamespace(host=host, url=f"http://{host}", seen=seen)
        finally:
            closing.set()
            server.shutdown()
