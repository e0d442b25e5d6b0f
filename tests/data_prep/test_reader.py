"""A store that fails, with the messages that ArrayRecord gives when its system calls do."""

import errno
import os

import numpy as np
import pytest

from data_prep import reader, retries
from data_prep.dataset import Dataset
from data_prep.errors import Transient


@pytest.fixture
def fail(monkeypatch):
    """Spoils the next few handles for good, in their opening or in their reads."""
    monkeypatch.setattr(retries, "FIRST_WAIT", 0)
    real = reader.ArrayRecordReader

    def inject(call, code, handles):
        class Spoilt:
            def ok(self):
                return call == "pread"

            def num_records(self):
                return int(self.ok())

            def read(self, *_):
                if call == "lseek":
                    raise RuntimeError("ArrayRecordReader only work on inputs with random access support.")
                raise RuntimeError(f"{call}() failed: {os.strerror(code)}; reading vectors.array_record")

            close = read

        spoilt = [Spoilt() for _ in range(handles)]
        monkeypatch.setattr(reader, "ArrayRecordReader", lambda *a, **k: spoilt.pop() if spoilt else real(*a, **k))

    return inject


@pytest.mark.parametrize("call", ["open", "lseek", "pread"])
@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOTCONN])
def test_a_passing_failure_is_retried_and_a_lasting_one_is_not_called_damage(walks, fail, call, code):
    expected, dataset = walks.vectors(5, 70), Dataset(walks.path)
    fail(call, code, retries.ATTEMPTS + 2)
    with pytest.raises(Transient, match="keeps failing"):
        dataset.vectors(5, 70)
    np.testing.assert_array_equal(dataset.vectors(5, 70), expected)


def test_a_handle_that_goes_stale_is_opened_again(walks, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT", 0)
    opened = set()

    class Ageing(reader.ArrayRecordReader):
        reads = 0

        def read(self, records):
            opened.add(self)
            self.reads += 1
            if self.reads > 2:  # its stamp, and one more
                raise RuntimeError(f"pread() failed: {os.strerror(errno.ESTALE)}")
            return super().read(records)

    monkeypatch.setattr(reader, "ArrayRecordReader", Ageing)
    dataset = Dataset(walks.path)
    np.testing.assert_array_equal(dataset.vectors(0, 9), dataset.vectors(0, 9))
    assert len(opened) == 2


def test_ids_in_any_order_and_past_one_request_give_what_each_gives_alone(walks, monkeypatch):
    monkeypatch.setattr(reader, "RECORDS_A_READ", 3)
    ids = np.random.default_rng(0).integers(walks.concepts, size=60)
    for each in (ids, np.sort(ids)):
        np.testing.assert_array_equal(walks.vectors(each, 1), [walks.vectors(one, 1)[0] for one in each])
        assert walks.texts(each) == [walks.texts([one])[0] for one in each]
