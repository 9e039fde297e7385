import json
from pathlib import Path

import pytest

from autopar.cli.main import main
from autopar.costmodel.hardware.links import bus_factor
from autopar.costmodel.importers import nccl_tests, paddle, topo
from autopar.costmodel.importers.merge import clean_text, import_files
from autopar.costmodel.presets import preset
from autopar.costmodel.profiles import load_cluster
from autopar.errors import AutoparError

PUBLISHED = Path(__file__).resolve().parents[4] / "shared" / "data" / "files"
EXPECTED = json.loads((PUBLISHED / "expected.json").read_text()) if PUBLISHED.is_dir() else {}
MATRIX = """\
      GPU0 GPU1 GPU2 GPU3 NIC0 CPU Affinity
GPU0  X    NV4  SYS  SYS  PIX  0-7
GPU1  NV4  X    SYS  SYS  PIX  0-7
GPU2  SYS  SYS  X    NV4  SYS  8-15
GPU3  SYS  SYS  NV4  X    SYS  8-15
"""


def log(op="allreduce", hosts="aaaa", checked=True, gpus=("NVIDIA H100 80GB HBM3",)):
    """A log in the new layout, of 10 us plus 1 us for each 10 kB. Its rows start at line 7."""
    redop = "none" if op in ("allgather", "alltoall", "broadcast") else "sum"
    root = 0 if op in ("broadcast", "reduce") else -1
    wrong = "0" if checked else "N/A"
    in_place = "N/A" if op in ("alltoall", "sendrecv") else wrong
    lines = ["# nThread 1 nGpus 1 minBytes 1000000 maxBytes 4000000 step: 2(factor)"]
    for rank, host in enumerate(hosts):
        gpu = gpus[rank % len(gpus)]
        lines.append(f"#  Rank {rank} Group 0 Pid 7 on {host} device {rank} [0x1b] {gpu}")
    lines.append("# size count type redop root time algbw busbw #wrong time algbw busbw #wrong")
    for size in (1000000, 2000000, 4000000):
        time_us = 10 + size / 1e4
        algbw = size / time_us / 1e3
        cells = f"{time_us:.1f} {algbw:.2f} {algbw * bus_factor(op, len(hosts)):.2f}"
        lines.append(f" {size} {size // 4} float {redop} {root} {cells} {wrong} {cells} {in_place}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth : 9", ""])


def description(bandwidth=50):
    def gpu(index):
        return {"global_id": index, "type": "GPU", "model": "Z1", "memory": "16", "hp_gflops": 1e5}

    link = {"source_global_id": 0, "target_global_id": 1, "type": "NVL", "bandwidth": bandwidth}
    machines = [{"hostname": "a", "devices": [gpu(0), gpu(1)], "links": [link]}]
    return json.dumps({"machines": machines}, indent=1)


@pytest.fixture
def imported(tmp_path):
    def run(*texts, name="run", **options):
        paths = [tmp_path / f"{name}{index or ''}.txt" for index in range(len(texts))]
        for path, text in zip(paths, texts):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return import_files(paths, **options)

    return run


@pytest.mark.skipif(not EXPECTED, reason="the published sample files are not here")
@pytest.mark.parametrize("name", EXPECTED)
def test_published_file(name, imported):
    want, text = EXPECTED[name], clean_text(PUBLISHED / name)
    cluster = imported((PUBLISHED / name).read_bytes())  # Under a name that gives nothing away.
    if name.startswith("nccl"):
        tables = nccl_tests.parse_log(text, "run")
        for table, row in zip(tables, want.get("tables", [want]), strict=True):
            assert table.op == row["collective"].replace("all_", "all")
            assert (table.ranks, table.nodes) == (row["ranks"], row["nodes"])
            assert len(table.rows) == row["data_rows"]
            assert sum(not r.bytes for r in table.rows) == row["zero_byte_rows"]
            assert want["gpu"] in cluster.device.model
            for size, time_us in row["spot_time_us"].items():
                seconds = cluster.collective_s(table.op, int(size), tuple(range(table.ranks)))
                assert seconds == pytest.approx(time_us * 1e-6)
    elif name.startswith("topo"):
        matrix = topo.parse_matrix(text, "run")
        assert (cluster.devices, matrix.nics) == (want["gpus"], want["nics"])
        for link in want["links"]:
            assert cluster.topology.kinds[int(link["a"][3:])][int(link["b"][3:])] == link["type"]
    else:
        described = paddle.parse_cluster(text, "run")
        assert (cluster.devices, cluster.nodes) == (want["gpus"], want["nodes"])
        assert cluster.device.model == want["gpu"].strip()
        assert [g.global_id for m in described.machines for g in m.gpus] == want["gpu_global_ids"]
        assert len(described.links) == want["link_entries"]
        for link in want["links"]:
            assert described.links[link["a"], link["b"]][:2] == (
                link["type"],
                link["bandwidth"] * 1e9,
            )
    saved = "My notes\n\n" + (PUBLISHED / name).read_text()
    assert imported(saved.replace("\n", "\r\n").encode("utf-8-sig")) == cluster


@pytest.mark.parametrize("op", nccl_tests.OPS)
@pytest.mark.parametrize("hosts", ["aa", "abab"])
def test_the_columns_name_the_collective(op, hosts, imported):
    cluster = imported(log(op, hosts))
    assert {(p.op, p.nodes) for p in cluster.collectives} == {(op, len(set(hosts)))}
    assert cluster.hosts[0].ranks == ((0, 1) if hosts == "aa" else (0, 2))
    assert cluster.basis == "mixed"


def test_then_the_file_name_and_then_the_user(imported):
    text = log("alltoall", checked=False)
    assert imported(text, name="my_all_to_all").collectives[0].op == "alltoall"
    assert imported(text, op="all_gather").collectives[0].op == "allgather"
    with pytest.raises(AutoparError, match=r"run\.txt:1: .*allgather and alltoall.*--op"):
        imported(text)


def test_a_log_also_prices_the_ops_and_sizes_that_it_lacks(imported):
    cluster = imported(log(), devices=16)
    seconds = cluster.collective_s("allgather", 10**9, (0, 1, 2, 3))
    assert 0.03 < seconds < 0.15  # Half an all-reduce at 10 GB/s, far from the preset's 2 ms.
    assert (cluster.devices, cluster.nodes) == (16, 4)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(" ", "\u00a0"),
        lambda text: "".join(f"2026-01-02 10:00:00 0: {line}\n" for line in text.splitlines()),
        lambda text: text.replace("-1 210.0", "-1host-1:7:7 [0] NCCL INFO Connected\n 210.0"),
        lambda text: text.replace("\n 2000000", "host-1:7:7 [0] NCCL INFO Connected\n 2000000"),
        lambda text: text.split("# Out of")[0],
    ],
)
def test_logs_as_people_save_them(save, imported):
    assert imported(save(log())) == imported(log())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (log().split(" 4000000 1")[0], ":8: the log is cut"),
        (log().split(" 9.52")[0], ":8: this row is cut short"),
        (log().split("# size")[0], ":5: the log is cut"),
        (log().split(" 4000000 1")[0] + log(), ":8: the log is cut"),
        (log().replace("9.52 14.29", "0.00 0.00"), ":8: a time or a bandwidth is zero"),
        (log().replace("210.0", "0.0"), ":8: a time or a bandwidth is zero"),
        (log().replace("210.0", "2100"), ":8: .*the row says"),
        (log().replace("14.29 0", "14.29 12"), ":8: this run gave wrong results"),
        (log().replace(": 0 OK", ": 4 FAILED"), ":10: this run failed"),
        ("a: Test NCCL failure common.cu:1 'unhandled system error'", ":1: this run failed"),
        (log().replace("Rank 2", "..."), ":1: .*'# Rank' lines are missing"),
        (log(hosts="a"), ":1: this run had one rank"),
        (MATRIX.rsplit("GPU3", 1)[0], ":4: the matrix is cut"),
        (MATRIX.replace("GPU1  NV4", "GPU1  NV0"), ":3: 'NV0' is not a link"),
        (MATRIX.replace("GPU1  NV4", "GPU1  SYS"), ":3: .*the way back"),
        (description(0), r": machines\[0\].links\[0\].bandwidth: expected float >"),
        (description()[:200], " is not valid JSON: line 14"),
        ("", ":1: this is not an nccl-tests"),
        ("\n", ":1: .*it is empty"),
        ("some notes", ":1: this is not an nccl-tests or rccl-tests log"),
        (MATRIX + MATRIX.rsplit("GPU3", 1)[0], ":9: the matrix is cut"),
        (description("50 GB/s"), ": .*bandwidth: expected float, got str.* GB/s.* no unit"),
        (description(50e9), ": .*bandwidth: expected float <.* GB/s"),
        (description().replace('"16"', "16384"), ": .*memory: expected float <.* GiB"),
        (
            description().replace('"NVL",', '"NVL", "bandwidth": 5,'),
            " .*'bandwidth' is given twice",
        ),
    ],
    ids=lambda value: value if value.startswith(":") else "",
)
def test_bad_files_are_named_with_their_line(text, message, imported):
    with pytest.raises(AutoparError, match=rf"run\.txt{message}"):
        imported(text)


def test_a_matrix_makes_bridged_pairs_faster(imported):
    cluster = imported(MATRIX, base="a100-80g")
    bridged, apart = (cluster.collective_s("allreduce", 1 << 28, pair) for pair in ((2, 3), (1, 2)))
    assert apart > 5 * bridged
    assert not cluster.warnings


def test_every_matrix_of_a_file_counts(imported):
    slower = MATRIX.replace("NV4", "SYS")
    assert imported(f"node a\n{MATRIX}\nnode b\n{slower}") == imported(MATRIX, slower)
    assert "matrices differ" in imported(MATRIX + slower).warnings[-1]
    assert imported(MATRIX + "GPU0 GPU1\nGPU0 X OK\nGPU1 OK X") == imported(MATRIX)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace(": 50", ": 50,"),
        lambda text: text.replace('"NVL",', '"NVL", // the bridge\n/* two links */'),
        lambda text: "See http://wiki/*\n" + text,
    ],
)
def test_descriptions_as_people_type_them(save, imported):
    assert imported(save(description())) == imported(description())


def test_a_description_of_an_unknown_gpu(imported):
    cluster = imported(description())
    assert (cluster.memory_bytes, cluster.peak_flops("bf16")) == (16 << 30, 1e14)
    assert cluster.node_link.bytes_per_s == 24e9  # The way back is missing.
    assert "no preset for Z1" in cluster.warnings[0]


def test_mixed_gpus_in_a_log(imported):
    cluster = imported(log(gpus=("NVIDIA H200", "NVIDIA A100-SXM4-40GB")))
    assert cluster.memory_bytes == preset("a100-40g", 1).memory_bytes
    assert "priced as the slowest" in cluster.warnings[0]


def test_the_command_imports_shows_and_keeps_its_output_on_failure(tmp_path, capfd):
    source, out = tmp_path / "run.log", tmp_path / "cluster.json"
    source.write_text(log())
    arguments = ["cluster", "import", str(source), "--base", "h100", "--out", str(out)]
    assert main(arguments) == 0
    assert "allreduce" in capfd.readouterr().out
    assert main(["cluster", "show", str(out), "--json"]) == 0
    shown = json.loads(capfd.readouterr().out)
    assert (shown["devices"], shown["nodes"]) == (4, 1)
    assert (
        shown["collectives"][0].items() >= {"op": "allreduce", "ranks": 4, "bytes": 10**6}.items()
    )
    source.write_text(log()[:-200])
    assert main(arguments) == 2
    assert load_cluster(out).to_dict() == shown
