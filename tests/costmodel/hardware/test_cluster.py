import json
import pickle
import re
from pathlib import Path

import pytest
from cpu_profile import with_slower_links
from hypothesis import given, settings
from hypothesis import strategies as st

from autopar.costmodel.hardware.links import OPS
from autopar.costmodel.presets import GPUS, preset
from autopar.costmodel.profile_format import decode
from autopar.costmodel.profiles import load_cluster
from autopar.errors import AutoparError

FIXTURE = Path(__file__).parents[2] / "fixtures" / "cluster_v1.json"
GIB = 1 << 30
CLUSTERS = st.sampled_from([preset(gpu, 64) for gpu in GPUS] + [load_cluster(FIXTURE)])
SIZES = st.integers(1, 1 << 16)


def test_a_version_1_profile_reproduces_its_points():
    cluster = load_cluster(FIXTURE)
    assert (cluster.devices, cluster.nodes, cluster.devices_per_node) == (4, 2, 2)
    assert [cluster.domains_of([rank]) for rank in range(4)] == [{0}, {1}, {0}, {1}]
    assert cluster.matmul_s(1024, 1024, 1024, "bf16") == pytest.approx(4e-5)
    assert cluster.memory_s(1 << 20) == pytest.approx(5e-6)
    assert cluster.collective_s("allreduce", 1 << 20, (0, 2)) == pytest.approx(3e-5)
    assert cluster.collective_s("allreduce", 1 << 20, (0, 1)) == pytest.approx(2e-3)
    assert 1e-5 < cluster.collective_s("allreduce", 1 << 18, (1, 3)) < 3e-5


@pytest.mark.parametrize("spec", [FIXTURE, "20xh100"])
def test_saving_and_pickling_keep_everything(spec, tmp_path):
    cluster = load_cluster(spec)
    cluster.matmul_s(8, 8, 8, "fp32")
    cluster.save(tmp_path / "c.json")
    for copy in (load_cluster(tmp_path / "c.json"), pickle.loads(pickle.dumps(cluster))):
        assert copy == cluster
        assert copy.fingerprint == cluster.fingerprint
    assert with_slower_links(cluster, 2).fingerprint != cluster.fingerprint


@given(CLUSTERS, SIZES, SIZES, SIZES, st.sampled_from(["fp32", "bf16", "fp16"]))
def test_no_matmul_beats_the_peak(cluster, m, n, k, dtype):
    assert cluster.matmul_s(m, n, k, dtype, 3) >= 6 * m * n * k / cluster.peak_flops(dtype)


@given(CLUSTERS, st.sampled_from(OPS), st.integers(1, GIB), st.sets(st.integers(0, 63), min_size=2))
@settings(max_examples=50)
def test_collectives_grow_with_size_sharing_and_slower_links(cluster, op, nbytes, members):
    ranks = tuple(sorted({rank % cluster.devices for rank in members}))
    seconds = cluster.collective_s(op, nbytes, ranks)
    assert cluster.collective_s(op, 2 * nbytes, ranks) >= seconds
    assert cluster.collective_s(op, nbytes, ranks, sharing=8) >= seconds
    slower = with_slower_links(cluster, 100)
    assert slower.collective_s(op, nbytes, ranks) == pytest.approx(100 * seconds)


def test_nothing_to_do_costs_nothing():
    cluster = load_cluster(FIXTURE)
    assert cluster.matmul_s(0, 8, 8, "bf16") == cluster.memory_s(0) == 0
    assert cluster.collective_s("allreduce", GIB, (3,)) == 0


def test_groups_share_a_network_only_once_its_nics_run_out():
    rail = tuple(range(0, 64, 8))

    def slowdown(cluster):
        alone = cluster.collective_s("allgather", 8 * GIB, rail)
        return cluster.collective_s("allgather", 8 * GIB, rail, sharing=8) / alone

    assert slowdown(preset("a100-80g", 64)) == 1
    assert slowdown(preset("a100-80g", 64, network_gbps_per_node=400)) == pytest.approx(4, rel=0.1)


def test_a_ring_uses_one_nic_for_each_of_its_ranks_on_a_node():
    cluster = preset("h100", 80)
    rates = []
    for per_node in (1, 2, 4, 8):
        ranks = tuple(rank for rank in range(80) if rank % 8 < per_node)
        seconds = cluster.collective_s("allgather", 16 * GIB, ranks)
        rates.append(16 * GIB * (1 - 1 / len(ranks)) / seconds)
    assert rates[:3] == pytest.approx([50e9, 100e9, 200e9], rel=0.1)
    assert rates[2] < rates[3] < cluster.node_link.bytes_per_s


def test_small_allreduces_take_a_tree_and_allgathers_a_ring():
    cluster = preset("h100", 8192)

    def growth(op):
        small, large = (cluster.collective_s(op, 1024, tuple(range(n))) for n in (512, 8192))
        return large / small

    assert growth("allreduce") < 2 < 10 < growth("allgather")


def test_kernel_shapes_matter():
    cluster, small = preset("a100-80g", 1), preset("a100-40g", 1)
    weight_bytes = 2 * 8192 * 8192
    skinny_s = cluster.matmul_s(16, 8192, 8192, "bf16")
    assert skinny_s == pytest.approx(cluster.memory_s(weight_bytes), rel=0.15)
    assert small.matmul_s(16, 8192, 8192, "bf16") > 1.2 * skinny_s
    assert cluster.optimizer_s(GIB, fused=False) > 2 * cluster.optimizer_s(GIB, fused=True)

    def attention_s(causal, backward):
        return cluster.attention_s(4, 32, 8, 4096, 4096, 128, "bf16", causal, backward)

    assert 1.7 < attention_s(False, False) / attention_s(True, False) <= 2
    assert 2.4 < attention_s(True, True) / attention_s(True, False) < 3


def test_preset_spellings_and_counts():
    assert load_cluster("16 x A100_40GB") == load_cluster("a100-40g", 16) == preset("a100-40g", 16)
    assert [len(host.ranks) for host in load_cluster("11xb200").hosts] == [8, 3]
    assert load_cluster("64xh100", 8).nodes == 1


@pytest.mark.parametrize(
    ("spec", "devices", "message"),
    [
        ("8xh1000", None, "Did you mean 'h100'"),
        ("h100", None, "8xh100"),
        ("0xh100", None, "1 to 131072"),
        ("999999xh100", None, "1 to 131072"),
        ("missing.json", None, "neither a profile file nor a preset"),
        ("8xh100", 16, "has 8 devices, not 16"),
        (None, 0, "1 or more"),
    ],
)
def test_bad_specs(spec, devices, message):
    with pytest.raises(AutoparError, match=message):
        load_cluster(spec, devices)


def test_a_hand_written_profile_overrides_its_base():
    cluster = decode(
        {
            "format": 1,
            "base": "h100",
            "nodes": 2,
            "devices_per_node": 4,
            "device": {"memory_bytes": 94e9, "peak_flops": {"bf16": 494.5e12}},
            "node_link": {"bytes_per_s": 1e9},
        }
    )
    assert (cluster.devices, cluster.memory_bytes, cluster.basis) == (8, 94e9, "preset")
    usual_s = preset("h100", 8).matmul_s(8192, 8192, 8192, "bf16")
    assert cluster.matmul_s(8192, 8192, 8192, "bf16") == pytest.approx(2 * usual_s, rel=0.01)
    assert cluster.collective_s("allreduce", 10**9, (0, 1)) == pytest.approx(1, rel=0.01)


def test_mixed_gpus_are_the_slowest_and_the_smallest():
    hosts = [{"gpu": "h100", "devices": 8}, {"gpu": "a100-40g", "devices": 4}]
    cluster, worst = decode({"format": 1, "hosts": hosts}), preset("a100-40g", 8)
    assert cluster.memory_bytes == worst.memory_bytes
    shape = (4096, 4096, 4096, "bf16")
    assert cluster.matmul_s(*shape) == pytest.approx(worst.matmul_s(*shape))
    assert "priced as the slowest" in cluster.warnings[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "reads format 1"),
        ({"netwrk": {}}, "Did you mean 'network'"),
        ({"network": {"nic": 1}}, "Did you mean 'nics'"),
        ({"hosts": [{"devices": 8, "adr": "a"}]}, "hosts[0] has no field 'adr'"),
        ({"basis": "guess"}, "measured|preset|mixed"),
        ({"network": {"bytes_per_s": 0}}, "network.bytes_per_s is 0"),
        ({"network": {"nics": 1.5}}, "network.nics: expected int"),
        ({"overlap": float("nan")}, "overlap: expected float"),
        ({"device": {"memory_bytes": 80}}, "Give it in bytes"),
        ({"hosts": [{"ranks": [0, 0]}]}, "each once"),
        ({"hosts": [{"devices": 4}]}, "disagrees with the hosts"),
        (
            {"collectives": [{"op": "allreduce"}]},
            "collectives[0]: object missing required field ranks",
        ),
        ({"device": {"memory_bytes": "80GB"}}, "with no unit or separator"),
        ({"network": {"bytes_per_s": 400}}, "network.bytes_per_s is 400, which no hardware has"),
        ({"node_link": {"latency_s": 5}}, "Give it in seconds"),
        ({"device": {"memory_bytes_per_s": 3350}}, "Give it in bytes a second"),
        ({"device": {"peak_flops": {"bf16": 989}}}, "Give it in FLOP/s"),
    ],
)
def test_bad_profiles_name_the_file_and_the_field(change, message, tmp_path):
    path = tmp_path / "c.json"
    path.write_text(json.dumps({"format": 1, "base": "h100", "devices": 8} | change))
    with pytest.raises(AutoparError, match=rf"c\.json: .*{re.escape(message)}"):
        load_cluster(path)


TYPED = '{"format": 1, "base": "h100", "name": "a//b",\n"nodes": 2}'


@pytest.mark.parametrize(
    "text",
    [
        f"// ours\n{TYPED}",
        TYPED.replace("2}", "2, /* so far */\n}"),
    ],
)
def test_profiles_as_people_type_them(text, tmp_path):
    (tmp_path / "c.json").write_text(text, encoding="utf-8")
    assert load_cluster(tmp_path / "c.json") == decode(json.loads(TYPED))


def test_a_name_keeps_its_curly_quotes(tmp_path):
    (tmp_path / "c.json").write_text(TYPED.replace("a//b", "“big”"), encoding="utf-8")
    assert load_cluster(tmp_path / "c.json").name == "“big”"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", " is empty"),
        (TYPED.replace("2}", '2, "nodes": 4}'), ".*'nodes' is given twice"),
        (f"```json\n{TYPED}\n```", ".*line 1, '```json'"),
        (TYPED.replace('"nodes"', "“nodes”"), ".*line 2, '“nodes”"),
        ("// ours\n" + TYPED.replace("2}", "2k}"), " is not valid JSON: line 3.* no unit"),
        ("format: 1\nbase: h100", ".*line 1.*A profile is one JSON object"),
    ],
)
def test_mistyped_profiles_are_named(text, message, tmp_path):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(AutoparError, match=rf"c\.json{message}"):
        load_cluster(tmp_path / "c.json")


JUNK = st.sampled_from([None, True, -1, 0, 3, 0.5, 1e30, "x", [], [1], {}, {"x": 1}])


@given(st.data())
@settings(max_examples=200)
def test_a_damaged_profile_is_refused_or_still_gives_times(data):
    parent = document = json.loads(FIXTURE.read_text())
    while True:
        key = data.draw(
            st.sampled_from(list(parent if type(parent) is dict else range(len(parent))))
        )
        if not isinstance(parent[key], dict | list) or data.draw(st.integers(0, 3)) == 0:
            break
        parent = parent[key]
    parent[key] = data.draw(JUNK)
    try:
        cluster = decode(document, "c.json")
    except AutoparError as error:
        assert str(error).startswith("c.json: ")
    else:
        assert cluster.matmul_s(64, 64, 64, "bf16") > 0
        assert cluster.collective_s("allreduce", 64, (0, 1, 2)) > 0


def test_a_devices_share_of_its_host():
    assert preset("h100", 2).host_memory_bytes == preset("h100", 64).host_memory_bytes == 252 * GIB
    host = {"capacity_bytes": 128 * GIB, "bytes_per_s": 10e9}
    own = decode({"format": 1, "base": "RTX 4090", "devices": 2, "host_memory": host})
    assert own.host_memory_bytes == 60 * GIB
    assert own.host_link_s(10**10) == pytest.approx(1, rel=1e-3)
    assert own.with_host_memory("64GiB").host_memory_bytes == 28 * GIB
    with pytest.raises(AutoparError, match="as in 128e9"):
        decode({"format": 1, "base": "h100", "devices": 2, "host_memory": {"capacity_bytes": 128}})


def test_a_profile_that_omits_the_host_gets_its_gpus_link_and_no_memory():
    document = preset("rtx4090", 2).to_dict()
    link = document.pop("host_memory")["bytes_per_s"]
    old = decode(document)
    assert (old.host_memory.bytes_per_s, old.host_memory_bytes) == (link, 0)


@pytest.mark.parametrize("gpu", GPUS)
def test_fp8_is_quicker_where_the_gpu_has_it(gpu):
    cluster = preset(gpu, 1)
    gain = cluster.matmul_s(8192, 8192, 8192, "bf16") / cluster.matmul_s(8192, 8192, 8192, "fp8")
    assert cluster.device.has_fp8 == (not gpu.startswith("a100"))
    assert 1.6 < gain < 2.3 if cluster.device.has_fp8 else gain == 1


@pytest.mark.parametrize("gpu", GPUS)
def test_a_profile_from_before_fp8_knows_whether_it_has_it(gpu):
    document = preset(gpu, 1).to_dict()
    for table in ("peak_flops", "matmul"):
        document["device"][table].pop("fp8", None)
    assert decode(document).device.has_fp8 == preset(gpu, 1).device.has_fp8


def test_a_rack_is_one_nvlink_domain():
    def gather_s(cluster, ranks):
        return cluster.collective_s("allgather", 1 << 30, tuple(ranks))

    racks, size = preset("gb200", 144), 1 << 30
    assert (racks.nodes, racks.devices_per_domain) == (36, 72)
    assert gather_s(racks, (0, 71)) == gather_s(racks, (0, 1)) < gather_s(racks, (0, 72)) / 5
    assert gather_s(racks, range(72)) < size / 400e9
    # A ring over two racks leaves each through all of its NICs.
    assert gather_s(racks, range(144)) < 2 * gather_s(racks, range(72))
    assert [preset("gb200", n).devices_per_domain for n in (8, 64, 256)] == [8, 64, 64]
    assert preset("h100", 256).devices_per_domain == 8


def test_a_mixed_cluster_has_fp8_only_if_all_its_gpus_do():
    for gpus, has_fp8 in [(("l40s", "a100-80g"), False), (("l40s", "h100"), True)]:
        hosts = [{"gpu": gpu, "devices": 1} for gpu in gpus]
        assert decode({"format": 1, "hosts": hosts}).device.has_fp8 == has_fp8
