import shutil
from pathlib import Path

import pytest

from tfx_flock import JournalError
from tfx_flock.search import events, journal
from tfx_flock.search.journal import Deposed, Reader, Writer
from tfx_flock.storage.location import Location


@pytest.fixture
def place(tmp_path):
    return Location.of(tmp_path)


def carrying(number):
    return events.Proposed(trial="0", values={"n": number})


def write(place, *numbers):
    writer = Writer(Reader(place))
    for number in numbers:
        writer.append([carrying(number)])
    return writer


def read(place):
    return [event.values["n"] for event in Reader(place).read().events]


def objects(place):
    return sorted(Path(place.uri).glob("*.json"))


def snapshot(place):
    return {file: file.read() for file in place.files()}


def test_coordinators_extend_each_others_records(place):
    write(place, 1, 2)
    write(place)
    write(place, 3)
    assert read(place) == [1, 2, 3]


def test_numbers_keep_their_type_and_precision(place):
    numbers = [0.1 + 0.2, 2**63 + 1, True, 1.0, float("inf"), "1"]
    write(place, *numbers)
    assert [(type(n), n) for n in read(place)] == [(type(n), n) for n in numbers]


@pytest.mark.parametrize("batches", [1, 3])
def test_a_last_write_torn_anywhere_is_dropped_with_a_warning(tmp_path, batches):
    original = Location.of(tmp_path / "original")
    write(original, 0)
    write(original, *range(1, batches + 1))
    for size in range(0, objects(original)[-1].stat().st_size - 1, 7):
        place = Location.of(shutil.copytree(original.uri, tmp_path / str(size)))
        objects(place)[-1].write_bytes(objects(place)[-1].read_bytes()[:size])
        assert "torn last write" in write(place, 9).inherited.warnings[0]
        assert read(place) == [*range(batches), 9]
        assert Reader(place).read().warnings == []


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda file: file.write_bytes(file.read_bytes().replace(b'"n":', b'"m":')), "is unreadable"),
        (lambda file: file.write_bytes(b""), "is unreadable"),
        (Path.unlink, "is missing"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b'"version":1', b'"version":2')), "Upgrade"),
    ],
)
@pytest.mark.parametrize("position", [0, 1, 2])
def test_other_damage_is_an_error_that_changes_nothing(place, damage, words, position):
    write(place, 1, 2)
    write(place, 3, 4)
    damage(objects(place)[position])
    before = snapshot(place)
    with pytest.raises(JournalError, match=words):
        Writer(Reader(place))
    assert snapshot(place) == before


def test_a_newer_last_write_is_not_taken_for_a_torn_one(place):
    write(place, 1)
    objects(place)[0].write_bytes(b'{"format":"tfx-flock-journal","version":2}\nanything')
    with pytest.raises(JournalError, match="version 2"):
        read(place)


@pytest.mark.parametrize("event", [{"event": "paused", "trial": "0"}, {"event": "started", "trial": "0"}, {}])
def test_an_unknown_event_is_an_error_even_in_the_last_write(place, event, monkeypatch):
    writer = write(place, 1)
    monkeypatch.setattr(events, "to_json", dict)
    writer.append([event])
    before = snapshot(place)
    with pytest.raises(JournalError, match=f"a {event.get('event')!r} event.*cannot read"):
        Writer(Reader(place))
    assert snapshot(place) == before


def test_only_the_newer_of_two_live_coordinators_can_extend_it(place):
    old = write(place, 1)
    new = write(place)
    with pytest.raises(Deposed):
        old.append([carrying("unacknowledged")])
    new.append([carrying(2)])
    assert read(place) == [1, 2]


def test_batches_are_bundled_under_a_reader(place, monkeypatch):
    monkeypatch.setattr(journal, "BUNDLE_SIZE", 4)
    writer, follower = write(place), Reader(place)
    for number in range(10):
        writer.append([carrying(number)])
        assert len(follower.read().events) == number + 1
    assert (read(place), len(objects(place))) == (list(range(10)), 4)
