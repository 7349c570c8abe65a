"""The registry's limits. Text is measured in bytes of UTF-8."""

ID_BYTES = 128  # request, claim and execution ids
KEY_BYTES = 256  # graph hashes, run ids, and the names of snapshots, labels and features
TEXT_BYTES = 1024  # volumes, label values, reasons and all other text
PATH_BYTES = 4096  # URIs and paths

LABELS = 64
INGREDIENTS = 500
BATCH = 1000  # entries in a request or a page
INPUTS = 5000
FILES = 500_000
REQUEST_VALUES = 750_000  # fields and entries at every depth, with each file as one

SAMPLE_BYTES = 256
HANDLE_BYTES = 16 * 2**10
SNAPSHOT_BYTES = 256 * 2**10  # without its file list
PAGE_BYTES = 3 * 2**20  # below gRPC's default receive limit, even with one more snapshot
REQUEST_BYTES = 32 * 2**20

DEFAULT_LEASE_SECONDS = 30
LEASE_SECONDS = (1, 86_400)
STALL_SECONDS = (2, 10**7)  # a writer reports its progress about once a second
WAIT_SECONDS = 3600
