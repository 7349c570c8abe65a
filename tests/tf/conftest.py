import pytest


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
