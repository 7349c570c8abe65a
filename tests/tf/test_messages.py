"""Our messages beside TensorFlow's."""

import pytest
from google.protobuf import descriptor_pb2

import snapreg
from tests.support import needs
from tests.support.processes import eventually, free_port

tf = needs.package("tensorflow")

from tensorflow.core.example.example_parser_configuration_pb2 import VarLenFeatureProto
from tensorflow.core.framework.resource_handle_pb2 import ResourceHandleProto
from tensorflow.core.protobuf.bfc_memory_map_pb2 import MemoryDump, SnapShot
from tensorflow.core.protobuf.data_service_pb2 import DataServiceMetadata
from tensorflow.core.protobuf.snapshot_pb2 import SnapshotMetadataRecord

import snapreg.tf

sqlite_only = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def shape(message):
    """All that decides a message's bytes and its JSON."""

    def field_shape(field):
        proto = descriptor_pb2.DescriptorProto()
        field.containing_type.CopyToProto(proto)
        (declared,) = (each for each in proto.field if each.name == field.name)
        values = field.enum_type and {v.name: v.number for v in field.enum_type.values}
        nested = field.message_type and shape(field.message_type)
        return field.name, field.type, declared.label, field.has_presence, values, nested

    return {field.number: field_shape(field) for field in message.fields}


@pytest.mark.parametrize(
    "theirs",
    [
        SnapshotMetadataRecord,
        ResourceHandleProto,
        DataServiceMetadata,
        VarLenFeatureProto,
        SnapShot,
    ],
)
def test_descriptors_match(theirs):
    ours = getattr(snapreg, theirs.DESCRIPTOR.name)
    assert shape(ours.DESCRIPTOR) == shape(theirs.DESCRIPTOR)


def test_a_memory_dump_has_its_samples_in_the_same_field():
    assert shape(snapreg.MemoryDump.DESCRIPTOR) == {4: shape(MemoryDump.DESCRIPTOR)[4]}


@sqlite_only
def test_a_record_that_tensorflow_wrote_is_found_by_another_process(
    server, registry, job, tmp_path
):
    list(tf.data.Dataset.range(10).snapshot(str(tmp_path / "tf")))
    (path,) = tmp_path.glob("tf/*/snapshot.metadata")
    record = SnapshotMetadataRecord.FromString(path.read_bytes())
    record.finalized = False
    registry.finalize(registry.register(record, uri=path.parent).id, num_elements=10)
    registry.report_memory(MemoryDump(snap_shot=[SnapShot(action_count=1, size=2)]))

    code = """
        import sys, tensorflow, snapreg  # the other order from this process
        client = snapreg.Client(sys.argv[1])
        print(client.lookup(sys.argv[2]).record.num_elements)
        print([s.uri for run in ("job", sys.argv[3]) for s in client.list_snapshots(run_id=run)])
        print(client.get_run("job").memory[0].size)
    """
    lines = job(code, server.address, record.graph_hash, record.run_id).finish()
    assert lines == ["10", str([str(path.parent)] * 2), "2"]


def test_handles_of_variables_tables_and_layers():
    variable = tf.Variable([[1.0, 2.0, 3.0]], name="w")
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), -1)
    of_variable, of_table = snapreg.tf.resource_handles(variable, table, variable)
    assert of_variable.name.startswith("w") and of_variable.hash_code
    assert [dim.size for dim in of_variable.dtypes_and_shapes[0].shape.dim] == [1, 3]
    assert "LookupInterface" in of_table.maybe_type_name

    lookup = tf.keras.layers.StringLookup(vocabulary=["a", "b"])
    model = tf.keras.Sequential([lookup, tf.keras.layers.Embedding(3, 2)])
    model(tf.constant([["a"]]))
    kinds = sorted(h.maybe_type_name for h in snapreg.tf.resource_handles(model))
    assert kinds == sorted([of_variable.maybe_type_name, of_table.maybe_type_name])
    with pytest.raises(TypeError, match="str"):
        snapreg.tf.resource_handles("w")


@sqlite_only
def test_the_keras_callback_reports_handles_and_memory(server, caplog):
    registry = server.client(timeout=1)
    model = tf.keras.Sequential([tf.keras.layers.Dense(2), tf.keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    data = tf.data.Dataset.from_tensors((tf.ones([4, 3]), tf.ones([4, 2]))).repeat(5)
    model.fit(data, callbacks=[snapreg.tf.Reporter(registry)], verbose=0)
    assert sum(item.live for item in registry.list_handles(run_id=registry.run_id)) >= 4
    memory = registry.get_run().memory
    assert (memory[0].action_count, memory[-1].action_count) == (1, 5) and memory[0].size > 2**26

    server.stop()  # training goes on without it
    model.fit(data, callbacks=[snapreg.tf.Reporter(registry)], verbose=0)
    eventually(lambda: "could not report" in caplog.text)


def test_training_does_not_wait_for_a_registry_that_is_down(job):
    """The job would outlast this test if `fit`, or its exit, waited for the client's timeout."""
    code = """
        import sys, tensorflow as tf, snapreg, snapreg.tf
        reporter = snapreg.tf.Reporter(snapreg.Client(sys.argv[1], timeout=3600))
        model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(tf.ones([8, 2]), tf.ones([8]), callbacks=[reporter], verbose=0)
        print("trained")
    """
    assert job(code, f"127.0.0.1:{free_port()}").finish() == ["trained"]
