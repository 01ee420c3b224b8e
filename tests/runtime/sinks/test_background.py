import pytest

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.pipeline.totals import Totals, TotalsFile
from edge_cil_runtime.sinks.base import Background
from edge_cil_runtime.sinks.lines import JsonLines
from tests.conftest import json_lines
from tests.rig import until


def test_events_that_met_a_full_disk_are_written_once_there_is_room(tmp_path):
    (path := tmp_path / "records.jsonl").write_text("{}\n")
    lines, notices = JsonLines(str(path), append=True), []
    with open("/dev/full", "wb", 0) as full:
        file, lines._file = lines._file, full
        sink = Background(lines, live=True, backlog=8, emit=notices.append)
        for event in Event("synced", "a"), Event("camera_lost", "b"):
            sink.on_event(event)
        until(lambda: notices)
        lines._file = file
        sink.on_event(Event("camera_back", "c"))
        with pytest.raises(EdgeCilError, match="No space left"):
            sink.close()
    assert [record.get("message") for record in json_lines(path.read_text())] == [None, "a", "b", "c"]
    assert [notice.kind for notice in notices] == ["sink_failed"]


def test_totals_that_could_not_be_written_do_not_wait_for_the_next_item(tmp_path):
    totals, later, folder = Totals("belt"), Totals("belt"), tmp_path / "cameras"
    totals.count_in([None])
    file = TotalsFile(totals, folder / "totals.json")
    folder.touch()
    totals.add(None, "gear", None)
    with pytest.raises(EdgeCilError, match="cannot write"):
        file.on_event(Event("item", "gear"))
    folder.unlink()
    file.on_frame([])
    later.load(folder / "totals.json")
    assert later.of().counts == {"gear": 1}
