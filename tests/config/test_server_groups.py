"""--sglang-config and --rollout-external-engine-addrs, from the flags to the plan."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from slime.config.layout import EnginePlace, engine_places
from slime.core.errors import UsageError
from slime.core.units import GIB
from slime.engines.client import WEIGHT_LOADERS
from slime.engines.external import with_external_engines
from slime.memory.plan import Limits, make_plan
from slime.memory.workload import Workload
from slime.models.flags import spec_from_flags
from tests.memory.test_wide_engines import MOE, QWEN3, parse

TWO_MODELS = """
sglang:
  - name: actor
    num_gpus_per_engine: 2
    server_groups:
      - {worker_type: regular, num_gpus: 8, num_gpus_per_engine: 8, overrides: {ep_size: 8, page_size: 16}}
      - {worker_type: regular, num_gpus: 2, overrides: {max-total-tokens: 5000}}
      - {worker_type: placeholder, num_gpus: 4}
  - name: judge
    model_path: judge
    engine_groups:
      - {num_gpus: 2}
"""
ONE = "sglang: [{name: actor, server_groups: [{num_gpus: 8, %s}]}]"
PAIR = "sglang: [{name: a, server_groups: [{num_gpus: 4}], %s}, {server_groups: [{num_gpus: 4}], %s}]"
DISK = "--update-weight-transport disk --update-weight-disk-dir weights"


@pytest.fixture
def with_file(tmp_path):
    def parsed(content, flags="--colocate"):
        (tmp_path / "engines.yaml").write_text(content)
        return parse(f"{MOE} --hf-checkpoint policy --sglang-config {tmp_path}/engines.yaml {flags}")

    return parsed


def test_a_group_beats_its_model_and_that_the_flags(with_file):
    config = with_file(TWO_MODELS, "--colocate --actor-num-nodes 2 --sglang-page-size 4")
    assert engine_places(config.cluster) == [
        EnginePlace(0, range(8)),
        EnginePlace(1, range(2), group=1),
        EnginePlace(1, range(6, 7), group=2),
        EnginePlace(1, range(7, 8), group=2),
    ]
    groups = config.for_groups()
    assert [(own.engine.sglang_ep_size, *own.sglang_options["page_size"]) for own in groups] == [
        (8, "16"),
        (1, "4"),
        (1, "4"),
    ]
    assert [own.cluster.engine_count for own in groups] == [2, 2, 2]
    assert config.flat().rollout_num_gpus == 16


def test_each_group_has_a_plan_and_the_job_needs_all_to_fit(with_file):
    config = with_file(TWO_MODELS, "--colocate --actor-num-nodes 2")

    def plan_with_judge(flags):
        judge = spec_from_flags(parse(f"--colocate {QWEN3} {flags}").model)
        workload = Workload(config, spec_from_flags(config.model), None, 100, frozen_specs={"judge": judge})
        return make_plan(workload, Limits(80 * GIB, 4000 * GIB)), judge

    plan, judge = plan_with_judge("")
    assert plan.fits
    assert [own.kv_tokens for own in plan.groups] == [64 * 1108, 5000, 64 * 1108]
    of_judge = {item.name: item.nbytes for item in plan.groups[2].allocations if item.owner == "engine"}
    assert of_judge["weights"] == 2 * judge.parameter_count
    assert "weights asleep" in of_judge
    assert not plan_with_judge("--num-layers 2000")[0].fits


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("", "", "sglang: field required"),
        ("- a", "", "at its top level"),
        (ONE % "gpus: 1", "", r"server_groups\.0\.gpus: extra inputs"),
        (ONE % "worker_type: prefill", "", "prefill and decode disaggregation is not built"),
        (ONE % "worker_type: regualr", "", "regualr` is unknown"),
        (ONE % "worker_type: placeholder", "", "actor has no engines"),
        (ONE % "num_gpus_per_engine: 3", "", "does not divide .* the group of actor"),
        (ONE % "overrides: {port: 1}", "", "set by the library"),
        (ONE % "overrides: {dp_size: 2}", "", "without --sglang-enable-dp-attention"),
        (ONE % "overrides: {ep_size: 0}", "", "ep_size: input should be greater"),
        (ONE % "overrides: {speculative_algorithm: NGRAM}", "", "cannot be set for one group"),
        (ONE % "", "--rollout-num-gpus 4", "have 8 GPUs, and --rollout-num-gpus is 4"),
        (ONE % "", "--auto-layout", "layout search covers neither"),
        (ONE % "", "--rollout-external-engine-addrs a:1", "exclude each other"),
        (PAIR % ("", "name: a"), "", "same name"),
        (PAIR % ("", "name: b"), "", "Give b `update_weights: false`"),
        (PAIR % ("model_path: other", "name: b"), "", "must be the one that is trained"),
        (PAIR % ("", "name: b, update_weights: false"), "--max-staleness 0", "frozen model while that is released"),
        (
            "sglang: [{name: a, server_groups: [{num_gpus: 1}, {num_gpus: 8, num_gpus_per_engine: 8}, {num_gpus: 7}]}]",
            "--actor-num-nodes 2",
            "Put the wider engines first",
        ),
    ],
)
def test_a_bad_file_is_refused(content, flags, cause, with_file):
    with pytest.raises(UsageError, match=cause):
        with_file(content, f"--colocate {flags}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rollout-external-engine-addrs http://a:1", "takes HOST:PORT"),
        ("--rollout-external-engine-addrs a:1 a:1", "twice"),
        ("--rollout-external-engine-addrs a:1 --colocate", "exclude each other"),
        ("--colocate --update-weight-transport disk", "needs --update-weight-disk-dir"),
        (f"--colocate {DISK} --update-weight-mode delta", "--update-weight-mode delta is not supported"),
        (f"--colocate {DISK} --update-weight-delta-encoding xor", "the delta mode of the weight sync is not built"),
    ],
)
def test_bad_flags_are_refused(flags, cause):
    with pytest.raises(UsageError, match=cause):
        parse(flags)


@pytest.fixture
def external():
    """Returns the config of a run whose engine answers /server_info so."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(server.info).encode())

    def asked(info, flags=""):
        server.info = info
        return with_external_engines(
            parse(f"{MOE} --rollout-external-engine-addrs 127.0.0.1:{server.server_port} {flags}")
        )

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield asked
        server.shutdown()


STOCK = {"tp_size": 16, "device": "cuda", "disaggregation_mode": "null", "custom_weight_loader": []}
WITH_LOADER = STOCK | {"custom_weight_loader": list(WEIGHT_LOADERS.values())}


def test_an_external_engine_tells_its_size_and_takes_no_room(external):
    config = external(WITH_LOADER)
    args = config.flat()
    assert (args.rollout_num_gpus, args.rollout_num_engines, args.rollout_external) == (16, 1, True)
    plan = make_plan(Workload(config, spec_from_flags(config.model), None, 100), Limits(80 * GIB, 1000 * GIB))
    assert {item.owner for item in plan.allocations} == {"trainer", "rollout manager"}
    assert not engine_places(config.cluster)
    assert external(STOCK, DISK).cluster.group.is_stock


@pytest.mark.parametrize(
    ("info", "flags", "cause"),
    [
        ([], "", "is no SGLang engine"),
        (STOCK, "", "Start it with --custom-weight-loader"),
        (STOCK, f"{DISK} --check-weight-update-equal", "Start it with --custom-weight-loader"),
        (STOCK | {"speculative_draft_model_path": "draft"}, DISK, "into its draft"),
        (WITH_LOADER | {"disaggregation_mode": "decode"}, "", "prefill and decode disaggregation is not built"),
        (WITH_LOADER | {"dp_size": 2}, "", "without DP attention"),
        (WITH_LOADER | {"device": "cpu"}, "", "runs on cpu, and the trainers on cuda"),
    ],
)
def test_an_unfit_external_engine_is_refused(info, flags, cause, external):
    with pytest.raises(UsageError, match=cause):
        external(info, flags)
