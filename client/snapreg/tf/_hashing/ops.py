"""What is known about TensorFlow's ops. A stateful op that is not listed here is refused."""

import re


def title(op: str) -> str:
    """A stage as its user wrote it, such as `flat_map()`."""
    name = re.sub(r"^Parallel|Dataset(V\d)?$", "", op)
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower() + "()"


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


PYTHON_CALLBACKS = _ops("PyFunc PyFuncStateless EagerPyFunc GeneratorDataset")

# Ops that read from storage, and the input that tells them where.
FILE_READERS = {
    "TFRecordDataset": "filenames",
    "TFRecordDatasetV2": "filenames",
    "TextLineDataset": "filenames",
    "CSVDataset": "filenames",
    "CSVDatasetV2": "filenames",
    "FixedLengthRecordDataset": "filenames",
    "FixedLengthRecordDatasetV2": "filenames",
    "ReadFile": "filename",
    "InitializeTableFromTextFile": "filename",
    "InitializeTableFromTextFileV2": "filename",
    "SnapshotChunkDataset": "chunk_file",
}
DIRECTORY_READERS = {
    "LoadDataset": "path",
    "ListSnapshotChunksDataset": "snapshot_path",
    "SnapshotDatasetReader": "shard_dir",
}
PATTERN_READERS = {"MatchingFiles": "pattern", "MatchingFilesDataset": "patterns"}
READERS = FILE_READERS | DIRECTORY_READERS | PATTERN_READERS
# These read more than the path they are given, such as a database's log or a checkpoint's shards.
UNTRACEABLE_READERS = _ops("""
    SqlDataset LMDBDataset RestoreV2 ImmutableConst GenerateVocabRemapping LoadAndRemapMatrix
""")

# They serve whatever an earlier run left on disk, or run a graph that is hidden in a string.
STATELESS_BUT_OPAQUE = _ops("SnapshotDataset SnapshotDatasetV2 DatasetFromGraph")

# Stages with a resource that carries over from one pass to the next, and the input that holds it.
PASS_STATE = {
    "ShuffleDatasetV3": "seed_generator",
    "GlobalShuffleDataset": "seed_generator",
    "RandomDatasetV2": "seed_generator",
    "CacheDatasetV2": "cache",
}

# The main graph makes a copy of each captured variable and table with these ops.
# Inside a function they would reach, by name, a resource whose contents are not in the graph.
MUTABLE_RESOURCES = _ops("VarHandleOp MutableHashTableV2 MutableHashTableOfTensorsV2")
RESOURCE_SETUP = MUTABLE_RESOURCES | _ops("""
    HashTableV2 AssignVariableOp LookupTableImportV2 InitializeTableV2 InitializeTableFromDataset
    InitializeTableFromTextFileV2
""")

# Stateful only in that each call draws the next numbers from the seeds in their attributes.
RANDOM = _ops("""
    RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal RandomShuffle RandomGamma
    ParameterizedTruncatedNormal RandomPoisson RandomPoissonV2 Multinomial RandomCrop
    SampleDistortedBoundingBox SampleDistortedBoundingBoxV2 UniformCandidateSampler
    LogUniformCandidateSampler AllCandidateSampler
""")

# Marked stateful, yet their results follow from their inputs and the functions that they call.
REPEATABLE = frozenset({*READERS, *UNTRACEABLE_READERS, *PASS_STATE}) - RESOURCE_SETUP | _ops("""
    Assert CheckNumerics CheckNumericsV2 Print PrintV2 Empty DeepCopy GuaranteeConst
    If Case While StatefulPartitionedCall StatelessRandomGetAlg
    ReadVariableOp ResourceGather ResourceGatherNd VariableShape VarIsInitializedOp
    DisableCopyOnRead LookupTableFindV2 LookupTableSizeV2
    TensorDataset TensorSliceDataset SparseTensorSliceDataset ListDataset RangeDataset RandomDataset
    ReduceDataset DatasetToSingleElement ScanDataset GroupByReducerDataset
    DummySeedGenerator DummyMemoryCache DummyIterationCounter
    AnonymousIteratorV3 MakeIterator IteratorGetNext IteratorGetNextAsOptional
    TensorArrayV3 TensorArrayReadV3 TensorArrayWriteV3 TensorArrayGatherV3 TensorArrayScatterV3
    TensorArrayConcatV3 TensorArraySplitV3 TensorArraySizeV3 TensorArrayCloseV3
""")

MAPS = _ops("MapDataset ParallelMapDatasetV2")
FLAT_MAPS = _ops("""
    FlatMapDataset InterleaveDataset ParallelInterleaveDatasetV4 LegacyParallelInterleaveDatasetV2
""")
BATCHES = _ops("BatchDatasetV2 ParallelBatchDataset PaddedBatchDatasetV2")

# Stages that pass on every element unchanged and in order.
TUNING_STAGES = _ops("""
    PrefetchDataset ModelDataset MaxIntraOpParallelismDataset PrivateThreadPoolDataset
""")

_HEAVY = re.compile(
    "Conv|MatMul|Einsum|Pool(?!Dataset)|FFT|Spectrogram|While"
    "|Image|Resize|Jpeg|Png|Gif|Bmp|WebP|Compressed"
)


def is_heavy(op: str) -> bool:
    """Whether the op may take far longer than it takes to read or store its data."""
    return op in PYTHON_CALLBACKS or bool(_HEAVY.search(op))
