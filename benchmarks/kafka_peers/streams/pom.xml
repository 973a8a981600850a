<project xmlns="http://maven.apache.org/POM/4.0.0">
  <!-- Resolves what Trivial.java needs. It builds nothing: java runs the source file. -->
  <modelVersion>4.0.0</modelVersion>
  <groupId>streamcell</groupId>
  <artifactId>kafka-streams-peer</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <!-- It brings the Jackson that it is tested with. -->
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka-streams</artifactId>
      <version>4.4.0</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
