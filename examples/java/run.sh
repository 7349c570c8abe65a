#!/usr/bin/env bash
# Generates the stubs, compiles Example.java and runs it, with Debian's packages:
#   apt-get install default-jdk-headless protobuf-compiler protobuf-compiler-grpc-java-plugin \
#     libgrpc-java libprotobuf-java libguava-java libnetty-java libperfmark-java \
#     libgeronimo-annotation-1.3-spec-java
set -euo pipefail
here=$(dirname "$0")
protos=$here/../../protos
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

printf -v jars '/usr/share/java/%s.jar:' \
  grpc-{api,context,core,netty,protobuf,protobuf-lite,stub} protobuf guava perfmark-api \
  netty-{buffer,codec,codec-http,codec-http2,common,handler,handler-proxy,resolver,transport} \
  geronimo-annotation-1.3-spec

# By its path, since the code that protoc writes must match the version of protobuf.jar.
/usr/bin/protoc -I "$protos" --java_out="$build" --grpc-java_out="$build" \
  --plugin=protoc-gen-grpc-java=/usr/bin/grpc_java_plugin "$protos"/snapreg/v1/*.proto
javac -J-XX:TieredStopAtLevel=1 -cp "$jars$build" -d "$build" "$here/Example.java"
java -XX:TieredStopAtLevel=1 -cp "$jars$build" Example "$@"
