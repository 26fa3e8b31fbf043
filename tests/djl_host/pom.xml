<?xml version="1.0" encoding="UTF-8"?>
<!-- Only fetches DJL's published Python engine. Host.java runs straight from its source. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>slotwise</groupId>
  <artifactId>djl-test-host</artifactId>
  <version>1</version>
  <dependencies>
    <dependency>
      <groupId>ai.djl.python</groupId>
      <artifactId>python</artifactId>
      <version>0.34.0</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>2.0.17</version>
    </dependency>
  </dependencies>
</project>
