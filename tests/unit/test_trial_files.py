import pytest

from tfx_flock.storage.location import Location
from tfx_flock.tuner.trial_files import TrialFiles


@pytest.mark.parametrize(("name", "is_users"), [("checkpoint.weights.h5", False), ("checkpoint.pt", True)])
def test_only_keras_tuners_own_checkpoint_is_not_the_users(tmp_path, name, is_users):
    files = TrialFiles(lambda _: str(tmp_path), Location.of(tmp_path / "store"), tmp_path)
    (files.directory("0") / name).touch()
    assert files.has_users_files("0") == is_users
