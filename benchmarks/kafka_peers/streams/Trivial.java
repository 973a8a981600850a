import com.fasterxml.jackson.core.StreamReadFeature;
import com.fasterxml.jackson.core.StreamWriteFeature;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.json.JsonMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Produced;

/** The trivial step in Kafka Streams, exactly once: `java Trivial.java BROKER SOURCE NAME STATE_DIR`. */
public class Trivial {
    // Jackson's fast routines for doubles are off by default.
    private static final ObjectMapper JSON = JsonMapper.builder()
            .enable(StreamReadFeature.USE_FAST_DOUBLE_PARSER)
            .enable(StreamWriteFeature.USE_FAST_DOUBLE_WRITER)
            .build();

    static byte[] withSum(byte[] value) {
        try {
            ObjectNode record = (ObjectNode) JSON.readTree(value);
            record.put("sum", record.get("x0").asDouble() + record.get("x1").asDouble());
            return JSON.writeValueAsBytes(record);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    public static void main(String[] arguments) {
        Properties settings = new Properties();
        settings.put("bootstrap.servers", arguments[0]);
        settings.put("application.id", arguments[2]);
        settings.put("state.dir", arguments[3]);
        settings.put("processing.guarantee", "exactly_once_v2");
        // As large as streamcell's batches, and as rare as its commits in a backlog.
        settings.put("commit.interval.ms", 500);
        settings.put("producer.batch.size", 512 * 1024);
        settings.put("producer.linger.ms", 100);
        settings.put("consumer.max.poll.records", 10_000);
        settings.put("buffered.records.per.partition", 20_000);

        StreamsBuilder builder = new StreamsBuilder();
        builder.stream(arguments[1], Consumed.with(Serdes.ByteArray(), Serdes.ByteArray()))
                .mapValues(Trivial::withSum)
                .to(arguments[2], Produced.with(Serdes.ByteArray(), Serdes.ByteArray()));
        new KafkaStreams(builder.build(), settings).start();
    }
}
