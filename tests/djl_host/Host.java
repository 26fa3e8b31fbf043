import ai.djl.Model;
import ai.djl.inference.Predictor;
import ai.djl.inference.streaming.ChunkedBytesSupplier;
import ai.djl.modality.Input;
import ai.djl.modality.Output;
import ai.djl.ndarray.BytesSupplier;
import ai.djl.translate.NoopServingTranslatorFactory;
import com.google.gson.Gson;
import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.*;
import java.net.*;
import java.nio.charset.StandardCharsets;
import java.nio.file.*;
import java.util.*;
import java.util.concurrent.*;

/**
 * An HTTP front for DJL's published Python engine, whose own front is not on Maven.
 *
 * <p>The rolling loop, batch packing, async mode and the worker process are all DJL's. This file
 * only carries requests to them, so the mode must be named in the settings. Usage: MODEL_DIR PORT.
 */
public class Host {
    record Job(Input input, CompletableFuture<Output> done) {}

    static final int READ_TIMEOUT_SECONDS = 120;
    static final BlockingQueue<Job> jobs = new LinkedBlockingQueue<>();
    static final Map<String, Map<String, String>> adapters = new ConcurrentHashMap<>();
    static Predictor<Input, Output> predictor;

    public static void main(String[] args) throws Exception {
        Path dir = Path.of(args[0]).toAbsolutePath();
        Map<String, String> options = options(dir);
        Model model = Model.newInstance("model", "Python");
        // DJL's own threads would otherwise keep a failed start alive.
        Thread.currentThread().setUncaughtExceptionHandler((thread, failure) -> {
            failure.printStackTrace();
            System.exit(1);
        });
        model.load(dir, null, options);
        predictor = model.newPredictor(new NoopServingTranslatorFactory()
                .newInstance(Input.class, Output.class, model, Map.of()));
        Runtime.getRuntime().addShutdownHook(new Thread(predictor::close));
        registerAtStart(dir.resolve("adapters"));
        InetAddress loopback = InetAddress.getByName("127.0.0.1");
        HttpServer server =
                HttpServer.create(new InetSocketAddress(loopback, Integer.parseInt(args[1])), 2048);
        server.setExecutor(Executors.newCachedThreadPool());
        server.createContext("/", Host::serve);
        server.start();
        System.out.println("DJL's engine is serving on http://127.0.0.1:" + args[1] + "/invocations");
        work(Integer.parseInt(options.getOrDefault("batch_size", "1")),
                Integer.parseInt(options.getOrDefault("max_batch_delay", "100")));
    }

    static Map<String, String> options(Path dir) throws IOException {
        Map<String, String> options = new HashMap<>();
        System.getenv().forEach((name, value) -> {
            if (name.startsWith("OPTION_") && !value.isEmpty()) {
                String key = name.substring(7).toLowerCase(Locale.ROOT);
                options.put(key.equals("entrypoint") ? "entryPoint" : key, value);
            }
        });
        Properties file = new Properties();
        try (InputStream in = Files.newInputStream(dir.resolve("serving.properties"))) {
            file.load(in);
        }
        for (String key : file.stringPropertyNames()) {
            options.put(key.replaceFirst("^option\\.", ""), file.getProperty(key));
        }
        return options;
    }

    static void registerAtStart(Path folder) throws Exception {
        for (File src : Objects.requireNonNullElse(folder.toFile().listFiles(), new File[0])) {
            Input call = adapterCall("register_adapter", src.getName(), src.getPath(), Map.of());
            if (predictor.predict(call).getCode() >= 300) {
                throw new IllegalStateException("DJL's worker thread dies here: " + src);
            }
            adapters.put(src.getName(), Map.of("name", src.getName(), "src", src.getPath()));
        }
    }

    static Input adapterCall(String handler, String name, String src, Map<String, String> options) {
        Input input = new Input();
        input.addProperty("handler", handler);
        input.addProperty("name", name);
        if (src != null) {
            input.addProperty("src", src);
        }
        options.forEach(input::add);
        return input;
    }

    /** One thread feeds the predictor, as one of DJL Serving's workers does. */
    static void work(int batchSize, int delayMillis) throws InterruptedException {
        while (true) {
            List<Job> batch = new ArrayList<>(List.of(jobs.take()));
            long deadline = System.nanoTime() + delayMillis * 1_000_000L;
            while (batch.size() < batchSize && batch.get(0).input.getProperty("handler", null) == null) {
                Job next = jobs.poll(deadline - System.nanoTime(), TimeUnit.NANOSECONDS);
                if (next == null) {
                    break;
                }
                batch.add(next);
            }
            try {
                List<Output> outputs = predictor.batchPredict(batch.stream().map(Job::input).toList());
                for (int i = 0; i < batch.size(); i++) {
                    batch.get(i).done.complete(outputs.get(i));
                }
            } catch (Exception failure) {
                batch.forEach(job -> job.done.completeExceptionally(failure));
            }
        }
    }

    static Output call(Input input) throws Exception {
        Job job = new Job(input, new CompletableFuture<>());
        jobs.add(job);
        return job.done.get();
    }

    static void serve(HttpExchange exchange) throws IOException {
        String[] path = exchange.getRequestURI().getPath().split("/");
        try (exchange) {
            try {
                switch (path.length > 1 ? path[1] : "") {
                    case "ping" -> answer(exchange, 200, Map.of("status", "Healthy"));
                    case "adapters" -> manage(exchange, path);
                    case "invocations", "v1" -> invoke(exchange);
                    default -> answer(exchange, 404, Map.of("message", "no such route"));
                }
            } catch (IOException clientLeft) {
                // DJL never tells the handler.
            } catch (Exception failure) {
                answer(exchange, 503, Map.of("code", 503, "message", failure.toString()));
            }
        }
    }

    static Map<String, String> query(HttpExchange exchange) {
        Map<String, String> query = new HashMap<>();
        for (String pair : Objects.toString(exchange.getRequestURI().getRawQuery(), "").split("&")) {
            String[] parts = pair.split("=", 2);
            if (parts.length == 2) {
                query.put(parts[0], URLDecoder.decode(parts[1], StandardCharsets.UTF_8));
            }
        }
        return query;
    }

    static void manage(HttpExchange exchange, String[] path) throws Exception {
        Map<String, String> options = query(exchange);
        if (path.length == 2 && exchange.getRequestMethod().equals("GET")) {
            answer(exchange, 200, Map.of("adapters", List.copyOf(adapters.values())));
            return;
        }
        boolean registers = path.length == 2, removes = exchange.getRequestMethod().equals("DELETE");
        String name = registers ? options.get("name") : path[2];
        if (!registers && !adapters.containsKey(name)) {
            answer(exchange, 404, Map.of("message", "The adapter " + name + " was not found"));
            return;
        }
        if (!registers) {
            adapters.get(name).forEach(options::putIfAbsent);
        }
        Output output = call(removes
                ? adapterCall("unregister_adapter", name, null, Map.of())
                : adapterCall(registers ? "register_adapter" : "update_adapter",
                        name, options.get("src"), options));
        // In async mode this reads the status before Python has finished, as DJL Serving does.
        if (output.getCode() >= 300) {
            answer(exchange, output.getCode(), Map.of("message", output.getMessage()));
        } else if (registers && adapters.containsKey(name)) {
            answer(exchange, 409, Map.of("message", "The adapter " + name + " already exists"));
        } else {
            adapters.compute(name, (key, old) -> removes ? null : options);
            answer(exchange, 200, Map.of("status", output.getMessage()));
        }
    }

    static void invoke(HttpExchange exchange) throws Exception {
        Input input = new Input();
        exchange.getRequestHeaders().forEach((name, values) -> {
            if (!name.equalsIgnoreCase("X-Amzn-SageMaker-Custom-Attributes")) {
                input.addProperty(name, values.get(0));
                return;
            }
            for (String item : values.get(0).split(";")) {
                String[] parts = item.split("=", 2);
                if (parts.length == 2) {
                    input.addProperty(parts[0].trim(), parts[1].trim());
                }
            }
        });
        String id = input.getProperty("X-Request-Id", UUID.randomUUID().toString());
        input.addProperty("requestId", id);
        query(exchange).forEach(input::add);
        byte[] body = exchange.getRequestBody().readAllBytes();
        if (!input.getProperty("Content-Type", "").startsWith("application/x-www-form-urlencoded")) {
            input.add("data", body);
        }
        relay(exchange, call(input), id);
    }

    static void relay(HttpExchange exchange, Output output, String id) throws Exception {
        BytesSupplier data = output.getContent().isEmpty() ? BytesSupplier.wrap("") : output.getData();
        ChunkedBytesSupplier chunks = data instanceof ChunkedBytesSupplier c ? c : null;
        // The status and the headers are final only after the first chunk.
        byte[] first = chunks == null
                ? data.getAsBytes() : chunks.nextChunk(READ_TIMEOUT_SECONDS, TimeUnit.SECONDS);
        boolean more = chunks != null && chunks.hasNext();
        new HashMap<>(output.getProperties()).forEach(exchange.getResponseHeaders()::set);
        exchange.getResponseHeaders().set("x-request-id", id);
        exchange.sendResponseHeaders(output.getCode(), more ? 0 : first.length > 0 ? first.length : -1);
        OutputStream out = exchange.getResponseBody();
        out.write(first);
        while (chunks != null && chunks.hasNext()) {
            out.flush();
            out.write(chunks.nextChunk(READ_TIMEOUT_SECONDS, TimeUnit.SECONDS));
        }
    }

    static void answer(HttpExchange exchange, int status, Map<String, ?> json) throws IOException {
        byte[] body = new Gson().toJson(json).getBytes(StandardCharsets.UTF_8);
        exchange.sendResponseHeaders(status, body.length);
        exchange.getResponseBody().write(body);
    }
}
