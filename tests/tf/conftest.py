import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _cheap_collections():
    """Tracing makes much garbage, and each collection would go through all of TensorFlow."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def no_autograph():
    """It would rewrite each lambda, which takes longer than most tests do. Jobs keep it."""
    from tensorflow.python.autograph.core import ag_ctx

    with ag_ctx.ControlStatusCtx(ag_ctx.Status.DISABLED):
        yield


@pytest.fixture
def database(tmp_path):
    """What TensorFlow gets does not depend on the registry's database."""
    return f"sqlite:///{tmp_path}/snapreg.db"


@pytest.fixture
def snapshot(registry, tmp_path):
    """`snapreg.tf.snapshot`, on a root and a registry of this test's own."""
    import snapreg.tf

    return lambda dataset, root="root", registry=registry, **options: snapreg.tf.snapshot(
        dataset, tmp_path / root, registry=registry, **options
    )
