import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import java.util.UUID;
import java.util.concurrent.TimeUnit;
import snapreg.v1.FinalizeSnapshotRequest;
import snapreg.v1.ListSnapshotsRequest;
import snapreg.v1.LookupByGraphHashRequest;
import snapreg.v1.RegisterSnapshotsRequest;
import snapreg.v1.RegistryServiceGrpc;
import snapreg.v1.RegistryServiceGrpc.RegistryServiceBlockingStub;
import snapreg.v1.Snapshot;
import snapreg.v1.tensorflow.DataType;
import snapreg.v1.tensorflow.SnapshotMetadataRecord;

/** Records a snapshot unless its graph hash has one, and then lists the run's snapshots. */
public final class Example {
  private final ManagedChannel channel;

  private Example(ManagedChannel channel) {
    this.channel = channel;
  }

  public static void main(String[] arguments) {
    if (arguments.length != 3) {
      System.err.println("usage: run.sh RUN_ID GRAPH_HASH URI");
      System.exit(2);
    }
    String runId = arguments[0];
    String graphHash = arguments[1];
    String address = System.getenv().getOrDefault("SNAPREG_ADDRESS", "127.0.0.1:7070");
    var channel = ManagedChannelBuilder.forTarget("dns:///" + address).usePlaintext().build();
    try {
      var example = new Example(channel);
      if (example.lookUp(graphHash) == null) {
        Snapshot registered = example.register(runId, graphHash);
        print("registered", registered);
        // A real job writes its files here.
        print("finalized", example.finish(registered, arguments[2], 50_000));
      }
      print("found", example.lookUp(graphHash));
      example.list(runId);
    } finally {
      channel.shutdownNow();
    }
  }

  private Snapshot register(String runId, String graphHash) {
    var record =
        SnapshotMetadataRecord.newBuilder()
            .setGraphHash(graphHash)
            .setRunId(runId)
            .addDtype(DataType.DT_INT64);
    var request =
        RegisterSnapshotsRequest.newBuilder()
            .addSnapshots(Snapshot.newBuilder().setRecord(record))
            .setRequestId(UUID.randomUUID().toString()); // makes this request safe to send again
    return registry().registerSnapshots(request.build()).getSnapshots(0);
  }

  private Snapshot finish(Snapshot snapshot, String uri, long elements) {
    var request =
        FinalizeSnapshotRequest.newBuilder()
            .setSnapshotId(snapshot.getId())
            .setUri(uri)
            .setNumElements(elements);
    return registry().finalizeSnapshot(request.build()).getSnapshot();
  }

  /** Null if nothing is finalized under the hash. */
  private Snapshot lookUp(String graphHash) {
    var request = LookupByGraphHashRequest.newBuilder().setGraphHash(graphHash);
    var response = registry().lookupByGraphHash(request.build());
    return response.hasSnapshot() ? response.getSnapshot() : null;
  }

  private void list(String runId) {
    var request = ListSnapshotsRequest.newBuilder().setRunId(runId);
    do { // only an empty token means the end
      var page = registry().listSnapshots(request.build());
      page.getSnapshotsList().forEach(snapshot -> print("listed", snapshot));
      request.setPageToken(page.getNextPageToken());
    } while (!request.getPageToken().isEmpty());
  }

  /** A stub for one call, since a deadline runs from when it is set. */
  private RegistryServiceBlockingStub registry() {
    return RegistryServiceGrpc.newBlockingStub(channel).withDeadlineAfter(30, TimeUnit.SECONDS);
  }

  private static void print(String step, Snapshot snapshot) {
    System.out.println(
        String.join(" ", step, snapshot.getId(), snapshot.getState().name(), snapshot.getUri()));
  }
}
