<project xmlns="http://maven.apache.org/POM/4.0.0">
  <!-- Resolves Apache Kafka for the tests, the benchmarks and `make kafka`. It builds nothing. -->
  <modelVersion>4.0.0</modelVersion>
  <groupId>streamcell</groupId>
  <artifactId>local-kafka</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <properties>
    <!-- The variable KAFKA_VERSION chooses another. -->
    <kafka.version>4.4.0</kafka.version>
  </properties>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>${kafka.version}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
