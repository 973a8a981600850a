// Talks to pipeline.toml with Apache's own client and no Python. With that pipeline running:
//
//   mvn -q dependency:build-classpath -Dmdep.outputFile=target/classpath
//   java -cp "$(cat target/classpath)" PlantClient.java "$BROKER" "$PIPELINE"

import java.awt.image.BufferedImage;
import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import javax.imageio.ImageIO;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.msgpack.core.MessagePack;
import org.msgpack.value.Value;

public class PlantClient {
    static final int SAMPLES = 300;

    public static void main(String[] arguments) throws IOException {
        String broker = arguments[0], pipeline = arguments[1];
        var bytes = new ByteArraySerializer();
        try (var producer = new KafkaProducer<>(Map.of("bootstrap.servers", broker), bytes, bytes)) {
            for (int row = 0; row < SAMPLES; row++) {
                producer.send(new ProducerRecord<>(pipeline + "-samples", "pump-1".getBytes(), sample(row)));
            }
            producer.send(new ProducerRecord<>(pipeline + "-frames", squareOnBlack()));
        }

        var last = read(broker, pipeline + "-predictions", SAMPLES).get(SAMPLES - 1);
        System.out.println("pressure " + last.get("pressure").asFloatValue().toDouble());
        System.out.println("prediction " + last.get("prediction").asFloatValue().toDouble());
        System.out.println("quality " + last.get("prediction_quality").asStringValue().asString());

        var frame = read(broker, pipeline + "-edges", 1).get(0);
        var edges = ImageIO.read(new ByteArrayInputStream(frame.get("data").asBinaryValue().asByteArray()));
        int white = 0;
        for (int pixel : edges.getRGB(0, 0, edges.getWidth(), edges.getHeight(), null, 0, edges.getWidth())) {
            white += pixel & 1;
        }
        System.out.println("frame " + edges.getWidth() + "x" + edges.getHeight());
        System.out.println("edge_pixels " + white);
    }

    static byte[] sample(int row) throws IOException {
        double speed = 1000 + 37 * row % 500;
        try (var packer = MessagePack.newDefaultBufferPacker()) {
            packer.packMapHeader(2);
            packer.packString("speed").packDouble(speed);
            packer.packString("pressure").packDouble(speed * speed / 1e5);
            return packer.toByteArray();
        }
    }

    static byte[] squareOnBlack() throws IOException {
        var image = new BufferedImage(160, 120, BufferedImage.TYPE_INT_RGB);
        for (int y = 30; y < 90; y++) {
            for (int x = 50; x < 110; x++) {
                image.setRGB(x, y, 0xFFFFFF);
            }
        }
        var png = new ByteArrayOutputStream();
        ImageIO.write(image, "png", png);
        return png.toByteArray();
    }

    static List<Map<String, Value>> read(String broker, String topic, int count) throws IOException {
        // Without read_committed, the results of a transaction that a crash aborted would be read too.
        Map<String, Object> settings = Map.of(
            "bootstrap.servers", broker, "isolation.level", "read_committed", "auto.offset.reset", "earliest");
        var records = new ArrayList<Map<String, Value>>();
        var bytes = new ByteArrayDeserializer();
        try (var consumer = new KafkaConsumer<>(settings, bytes, bytes)) {
            consumer.assign(
                consumer.partitionsFor(topic).stream().map(info -> new TopicPartition(topic, info.partition())).toList());
            var deadline = Instant.now().plusSeconds(60);
            while (records.size() < count) {
                if (Instant.now().isAfter(deadline)) {
                    throw new IOException("too few records came on " + topic + "; is the pipeline running?");
                }
                for (var message : consumer.poll(Duration.ofMillis(200))) {
                    var fields = new HashMap<String, Value>();
                    MessagePack.newDefaultUnpacker(message.value()).unpackValue().asMapValue().map()
                        .forEach((name, value) -> fields.put(name.asStringValue().asString(), value));
                    records.add(fields);
                }
            }
        }
        return records;
    }
}
