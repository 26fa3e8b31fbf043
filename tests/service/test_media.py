"""Fetching and decoding pictures, which is the same on every engine."""

import base64
import os

import numpy as np
import pytest
from PIL import Image

from slotwise.protocol.engine import RenderedChat
from tests.support.client import lmi
from tests.support.local import until
from tests.support.pictures import address, chat, draw, hosting, saved
from tests.support.scripted import ScriptedEngine

RED = draw("red")


@pytest.fixture
def seeing(local, tiny):
    """Open the service on an engine that keeps the media which it is given in `seen`."""

    def open_(**options):
        engine = ScriptedEngine(tiny.base)
        engine.seen = []
        engine.amend(media={"image": 4, "audio": 1})

        def render(conversation, constraint):
            engine.seen += conversation.media
            return RenderedChat([*"".join(m.text for m in conversation.messages).encode()])

        engine.render_chat = render
        return local(engine=engine, **options)

    return open_


def sideways(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn it a quarter clockwise to view it
    return saved(RED.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=95)


def on_nothing():
    """The white around the shape is transparent black."""
    pixels = np.array(RED.convert("RGBA"))
    pixels[pixels[..., 1] == 255] = 0
    return Image.fromarray(pixels)


GREY = RED.convert("L")
AS_SAVED = {
    "PNG": (saved(RED), RED),
    "JPEG": (saved(RED, "JPEG", quality=95), RED),
    "CMYK": (saved(RED.convert("CMYK"), "JPEG", quality=95), RED),
    "WebP": (saved(RED, "WEBP", lossless=True), RED),
    "phone JPEG": (sideways("JPEG"), RED),
    "phone WebP": (sideways("WEBP"), RED),
    "grey": (saved(GREY), GREY),
    "16-bit grey": (saved(Image.fromarray(np.array(GREY).astype("uint16") * 257)), GREY),
    "transparent": (saved(on_nothing()), RED),
    "transparent GIF": (saved(on_nothing(), "GIF"), RED),
}


@pytest.mark.parametrize("name", AS_SAVED)
async def test_a_picture_as_people_save_it_comes_out_upright_in_rgb(seeing, name):
    data, expected = AS_SAVED[name]
    async with seeing() as service:
        assert (await service.ask(chat(data))).status == 200
    image = service.engine.seen[0].image
    assert (image.mode, image.size, image.info) == ("RGB", (96, 64), {})
    assert np.abs(np.array(image, float) - np.array(expected.convert("RGB"))).mean() < 4


async def test_base64_may_be_wrapped_unpadded_or_for_addresses(seeing):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (700, 700, 3), "uint8"))
    data = saved(noise) + b"x"
    texts = [base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")]
    async with seeing() as service:
        await service.ask(chat(*(f"data:image/png;base64,{text.decode()}" for text in texts)))
    assert [part.image.tobytes() for part in service.engine.seen] == [noise.tobytes()] * 2


async def test_sound_reaches_the_engine_as_it_was_sent(seeing):
    sound = {"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}}
    async with seeing() as service:
        await service.ask({"messages": [{"role": "user", "content": [sound, "Hi"]}]})
    (part,) = service.engine.seen
    assert (part.kind, part.data, part.content_type) == ("audio", b"RIFF", "audio/wav")


VIDEO = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
LIMITS = {"max_media_items": 3, "max_media_bytes": 5000, "max_media_pixels": 15_000}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (chat(RED, b"not a picture"), "messages[0].content[1] is not a PNG, JPEG"),
        (chat(saved(RED)[:-80]), "is a broken picture"),
        (chat(saved(RED.resize((8, 8)), "TIFF")), "is not a PNG, JPEG"),
        (chat("data:image/png,plain"), "data:TYPE;base64,DATA"),
        (chat("data:image/png;base64,é"), "is not valid base64"),
        (chat("s3://bucket/key"), "must have a data:"),
        (chat("file:///model/picture.png"), "option.allowed_local_media_path"),
        (chat(*[RED] * 4), "option.max_media_items"),
        (chat(b"x" * 3000, b"x" * 3000), "option.max_media_bytes"),
        (chat(RED, RED, RED), "option.max_media_pixels"),
        (chat(Image.new("1", (5000, 5000))), "option.max_media_pixels"),
        (chat(RED, truncate_prompt_tokens=4), "truncate_prompt_tokens is refused"),
        (chat(RED, mm_processor_kwargs={"size": 9}), "set option.mm_processor_kwargs"),
        ({"messages": [{"role": "user", "content": [VIDEO]}]}, "this model takes no video"),
        ({"messages": [{"role": "user", "content": [{"type": "image_embeds"}]}]}, "is refused"),
    ],
)
async def test_a_bad_part_is_refused_by_name(seeing, body, message):
    async with seeing(**LIMITS) as service:
        answer = await service.ask(body)
    assert answer.status == 400 and message in answer.error
    assert not service.engine.seen


async def test_files_are_read_only_under_the_allowed_folder(seeing, tmp_path):
    (folder := tmp_path / "my pictures").mkdir()
    RED.save(folder / "red.png")
    RED.save(tmp_path / "secret.png")
    (folder / "link.png").symlink_to(tmp_path / "secret.png")
    os.mkfifo(folder / "pipe")
    async with seeing(allowed_local_media_path=folder) as service:
        assert (await service.ask(chat((folder / "red.png").as_uri()))).status == 200
        for name in ("../secret.png", "%2e%2e/secret.png", "link.png"):
            answer = await service.ask(chat(f"{folder.as_uri()}/{name}"))
            assert "outside option.allowed_local_media_path" in answer.error
        assert "is not a file" in (await service.ask(chat((folder / "pipe").as_uri()))).error
    assert len(service.engine.seen) == 1


async def test_only_listed_hosts_are_asked_even_after_a_redirect(seeing):
    with hosting({"/red": saved(RED)}) as other:
        files = {
            "/red": saved(RED),
            "/moved": "/red",
            "/away": f"{other.url}/red",
            "/loop": "/loop",
        }
        with hosting({**files, "/large": b"x" * 9000}) as own:
            async with seeing() as service:
                answer = await service.ask(chat(f"{own.url}/red"))
            assert "option.allowed_media_domains" in answer.error and not own.seen
            async with seeing(allowed_media_domains=own.host, **LIMITS) as service:
                assert (await service.ask(chat(f"{own.url}/moved", RED))).status == 200
                for url, message in {
                    f"{own.url}/away": "option.allowed_media_domains",
                    f"{other.url}/red": "option.allowed_media_domains",
                    f"http://{own.host}@{other.host}/red": "option.allowed_media_domains",
                    f"{own.url}/loop": "redirected more than 5 times",
                    f"{own.url}/missing": "answered 404",
                    f"{own.url}/large": "option.max_media_bytes",
                }.items():
                    assert message in (await service.ask(chat(url))).error
    assert not other.seen
    assert not any("Cookie" in headers for _, headers in own.seen)
    assert service.engine.seen[0].image.tobytes() == RED.tobytes()


async def test_a_slow_host_holds_up_nobody_else(seeing):
    with hosting({"/slow": None, "/red": saved(RED)}) as own:
        async with seeing(allowed_media_domains="127.0.0.1", media_fetch_timeout=600) as service:
            slow = [service.start(chat(f"{own.url}/slow"))[1] for _ in range(6)]
            await until(lambda: len(own.seen) == 6)
            for body in (lmi("Hi"), chat(address(RED)), chat(f"{own.url}/red")):
                assert (await service.ask(body)).status == 200
            assert not any(answer.done() for answer in slow)
        async with seeing(allowed_media_domains="127.0.0.1", media_fetch_timeout=0.05) as service:
            assert (
                "option.media_fetch_timeout" in (await service.ask(chat(f"{own.url}/slow"))).error
            )
