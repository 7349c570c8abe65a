"""The public names, so that they change only on purpose, and what `help()` says of them."""

import importlib
import inspect
import pkgutil
import re
import typing

import pytest

import snapreg
import snapreg.aio
from tests.support import needs

MODULES = """
    aio errors files files.collection files.importing files.verification hf tf
    v1 v1.registry_pb2 v1.registry_pb2_grpc v1.resources_pb2 v1.tensorflow_pb2
"""
NAMES = {
    "snapreg": """
        Claim Client Directory Rows Watch cached content make_key report_progress rows __version__
        ABANDONED DELETED DUPLICATE FINALIZED INVALID WRITING
        Cursor DataServiceMetadata DataType Execution ExecutionState File MemoryDump ResourceHandle
        ResourceHandleProto Run SnapShot Snapshot SnapshotMetadataRecord SnapshotState
        VarLenFeatureProto
        Error DataError RegistryError TransientError UsageError
        AlreadyExists BuildFailed Busy Damaged Diverged HistoryGone InUse InputsChanged
        InvalidArgument
        LeaseLost Misuse NotFound Overloaded PermissionDenied Unauthenticated Unavailable
        Unhashable Unstorable WrongState
    """,
    "snapreg.aio": "Claim Client Watch",
    "snapreg.files.collection": "Plan collect plan",
    "snapreg.files.importing": "import_paths",
    "snapreg.files.verification": "verify",
    "snapreg.hf": "load",
    "snapreg.tf": "Reporter graph_hash load put_handles resource_handles snapshot",
}
MEMBERS = {
    "Client": """
        abort address claim close delete finalize get_run get_snapshot invalidate list_handles
        list_runs list_snapshots lookup lookup_many materialize materialize_many put_handles
        register register_many report_memory reuse run_id watch
    """,
    "Claim": "abort finalize granted lost report_progress snapshot",
    "Watch": "close cursor",
}


def public(kind):
    return {name: member for name, member in inspect.getmembers(kind) if name[0] != "_"}


def test_the_modules():
    def under(path, prefix=""):
        for module in pkgutil.iter_modules([path]):
            if module.name[0] != "_":
                yield prefix + module.name
                yield from under(f"{path}/{module.name}", f"{prefix}{module.name}.")

    assert sorted(under(snapreg.__path__[0])) == sorted(MODULES.split())


@pytest.mark.parametrize("name", NAMES)
def test_the_names(name):
    if name == "snapreg.tf":
        needs.package("tensorflow")
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(NAMES[name].split())
    assert all(hasattr(module, each) for each in module.__all__)


@pytest.mark.parametrize("module", [snapreg, snapreg.aio], ids=["blocking", "asyncio"])
@pytest.mark.parametrize("name", MEMBERS)
def test_methods_have_true_signatures_and_whole_descriptions(module, name):
    members = public(getattr(module, name))
    assert sorted(members) == sorted(MEMBERS[name].split())
    for title, method in members.items():
        assert method.__doc__, title
        if not callable(method):
            continue
        hints, parameters = typing.get_type_hints(method), inspect.signature(method).parameters
        assert hints.keys() == {*parameters, "return"} - {"self"}, title
        assert "Generator" not in str(hints["return"]), title
        assert ("Returns:" in method.__doc__) == (hints["return"] is not type(None)), title
        if (name, title) != ("Claim", "finalize"):  # it refers to the client's
            listed = re.findall(r"^ *([a-z_, ]+): ", method.__doc__, re.M)
            assert parameters.keys() - {"self"} <= set(", ".join(listed).split(", ")), title
