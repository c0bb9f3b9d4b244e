"""Where a run's weights come from and go to, all checked before anything starts. Needs no torch."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from slime.checkpoint.draft_folder import common_tokens, write_blank_draft
from slime.checkpoint.draft_source import find_draft
from slime.checkpoint.export_folder import check_destination, export_path, refuse_foreign, rounds_in_the_way
from slime.checkpoint.folder import (
    chosen_folder,
    iteration_folder,
    latest_iteration,
    read_manifest,
    torch_dist_folder,
)
from slime.checkpoint.hf_weights import HuggingFaceWeights, as_stored
from slime.checkpoint.hub import model_folder
from slime.checkpoint.lora_source import Base, check_adapters, holds_adapters, tuned_spec
from slime.checkpoint.mtp_source import find_mtp
from slime.checkpoint.stop_tokens import engine_stop_ids, read_stop_ids, special_tokens, unlisted
from slime.checkpoint.torch_dist_index import TorchDistIndex
from slime.config import Config
from slime.core.durable_files import check_writable
from slime.core.errors import UsageError
from slime.core.installation import install_command
from slime.layers.embedding import HEAD_WEIGHT
from slime.models import ModelSpec, load_spec
from slime.models.eagle3 import DraftSpec, new_draft_config
from slime.models.flags import checked_spec, with_images_if_asked
from slime.models.fp8 import fp8_notices
from slime.models.layout import check_layout


@dataclass(frozen=True)
class ModelSources:
    spec: ModelSpec
    hf_folder: Path
    policy: Path
    reference: Path | None = None
    first_round: int = 0
    resumed_round: int | None = None  # that of `policy`, which --start-rollout-id does not change
    optimizer_steps: int | None = None  # set if the optimizer's state is to be loaded from `policy`
    draft_folder: Path | None = None
    draft: DraftSpec | None = None
    draft_is_blank: bool = False
    teacher: Path | None = None
    mtp: Path | None = None  # set if the MTP layer is trained
    critic: "ModelSources | None" = None
    policy_spec: ModelSpec | None = None  # of a critic's `policy` or `base`, if that is a language model
    has_stray_head: bool = False  # config.json ties the head, and the files of `hf_folder` hold another
    base: Base | None = None  # under LoRA. `policy` is then a checkpoint of adapters, or else this model
    frozen: dict[str, tuple[Path, ModelSpec]] = field(default_factory=dict)  # the other models of --sglang-config


def frozen_served_models(config: Config, has_weights: bool = True) -> dict[str, tuple[Path, ModelSpec]]:
    """Return, by name, the folder and the spec of each model of --sglang-config that is not trained."""
    found = {}
    for name, path in {group.model: group.frozen_path for group in config.cluster.groups}.items():
        if path is not None:
            flag = f"The model_path of {name} in --sglang-config"
            folder = model_folder(path, flag) if has_weights else model_folder(path, flag, ("config.json",))
            found[name] = folder, as_stored(load_spec(folder), folder) if has_weights else load_spec(folder)
    return found


def find_sources(config: Config) -> ModelSources:
    flags = config.checkpoint
    hf_folder = model_folder(str(flags.hf_checkpoint), "--hf-checkpoint")
    declared = with_images_if_asked(config, checked_spec(config.model, hf_folder), hf_folder)
    stored = as_stored(declared, hf_folder)
    spec = tuned_spec(declared if stored != declared and _starts_without_head(config) else stored, config.tuning)
    check_layout(config, spec)
    load = Path(flags.load).expanduser().absolute() if flags.load else None
    iteration, policy = _loaded_iteration(config), None
    if load and flags.ckpt_step is not None:
        policy = _checked_policy(chosen_folder(load, flags.ckpt_step, "--ckpt-step"), spec)
    elif load and _holds_weights(load):
        policy = _checked_policy(load, spec)
    elif load and config.rollout.num_rollout == 0:
        raise UsageError(f"--load {load} holds no weights to evaluate. Name a checkpoint, or leave the flag out.")
    reference = None
    if config.algorithm.has_reference or spec.lora or not policy:
        folder = hf_folder if flags.ref_load == flags.hf_checkpoint else model_folder(str(flags.ref_load), "--ref-load")
        if flags.ref_ckpt_step is not None:
            folder = chosen_folder(folder, flags.ref_ckpt_step, "--ref-ckpt-step")
        reference = _checked(folder, spec, is_described=folder == hf_folder)
    policy = policy or reference
    assert policy is not None
    base = Base.at(reference) if spec.lora and reference else None
    if base and policy.resolve() != base.path.resolve():
        _check_adapters(policy, spec, base)
    first_round = _round_after(iteration)
    if flags.save:
        save = Path(flags.save).expanduser().absolute()
        _check_save_folder(save, resumed_from=load, iteration=iteration)
        if flags.save_hf:
            _check_exports(config, flags.save_hf, first_round, save, [hf_folder, policy, reference or policy])
    has_untrained = spec.vision or (spec.untrained_prefixes and flags.save_hf)
    if config.engine.rollout_engine == "embedded" or config.device == "cpu" or has_untrained:
        HuggingFaceWeights(hf_folder, spec)  # these engines boot from it, and no checkpoint holds untrained tensors
    if spec.is_recurrent and config.training.fused_kernels and importlib.util.find_spec("fla") is None:
        raise UsageError(f"This model's linear attention needs fla-core on a GPU. Run: {install_command('gpu')}")
    draft_folder, draft = find_draft(config, spec, policy if first_round else None)
    teacher = config.algorithm.opd_teacher_load
    sources = ModelSources(
        spec=spec,
        hf_folder=hf_folder,
        has_stray_head=stored != declared,
        frozen=frozen_served_models(config),
        policy=policy,
        base=base,
        reference=reference if config.algorithm.has_reference else None,
        first_round=_first_round(config, iteration),
        resumed_round=iteration if isinstance(iteration, int) else None,
        optimizer_steps=_optimizer_steps(policy, config, spec) if first_round and not flags.no_load_optim else None,
        draft_folder=draft_folder,
        draft=draft,
        mtp=find_mtp(config, spec, hf_folder, policy, resumes=first_round > 0),
        teacher=_checked(model_folder(teacher, "--opd-teacher-load"), spec) if teacher else None,
    )
    return replace(sources, critic=_critic(config, sources)) if config.algorithm.has_critic else sources


def source_notices(config: Config, sources: ModelSources) -> Iterator[str]:
    """Yield what a user should know of how the model's files are read."""
    folder = sources.hf_folder
    yield from fp8_notices(config, sources.spec, folder)
    if sources.has_stray_head:
        fact = f"{folder} sets tie_word_embeddings, but holds an lm_head.weight that differs from the embedding."
        if sources.spec.head.is_tied:
            yield f"{fact} {sources.policy} has no head, so this run stays tied. To use that head, start from {folder}."
        else:
            yield f"{fact} As in transformers, the head is untied."
    words = config.sglang_options.get("context_length", [0])
    positions, wanted = sources.spec.max_position_embeddings, config.data.rollout_max_context_len or 0
    if (wanted := max(wanted, int(words[0]))) > positions:
        yield (
            f"Samples end at the {positions} max_position_embeddings of {folder / 'config.json'}, not at {wanted} "
            "tokens. If the model has been extended, as by YaRN, raise that key too."
        )
    if (folder / "adapter_config.json").is_file() and not config.tuning.lora_adapter_path:
        yield f"The adapter in {folder} is neither applied nor exported. To train on from it, add --lora-adapter-path."
    starts = sources.base.path if sources.base else sources.policy, sources.reference, sources.teacher
    for path in dict.fromkeys(filter(None, starts)) if sources.spec.tower else ():
        if (stored := torch_dist_folder(path)) and not TorchDistIndex(stored).has_tower:
            yield f"{path} holds no vision tower, so it gets that of {folder}."
    taught = read_stop_ids(sources.policy) if config.cluster.rollout_num_gpus else set()
    if taught and (ids := unlisted(taught - engine_stop_ids(config, folder, special_tokens(folder)), folder)):
        stops = " ".join(map(str, ids))
        yield f"{sources.policy} ends its turns where the engines do not stop. Add --rollout-stop-token-ids {stops}."


def _starts_without_head(config: Config) -> bool:
    """Return whether the first weights are a torch_dist checkpoint of a tied model."""
    for path in (Path(name).expanduser() for name in (config.checkpoint.load, config.checkpoint.ref_load) if name):
        if _holds_weights(path):
            if (folder := torch_dist_folder(path)) and holds_adapters(folder):
                continue
            return folder is not None and HEAD_WEIGHT not in TorchDistIndex(folder).tensors
    return False


def _critic(actor_config: Config, actor: ModelSources) -> ModelSources:
    """Find the critic's sources: it resumes with the actor, or starts from its own `load` or the actor's weights."""
    config = actor_config.for_critic()
    flags, actor_flags, spec = config.checkpoint, actor_config.checkpoint, actor.spec.as_critic()
    critic = ModelSources(spec, actor.hf_folder, actor.policy, first_round=actor.first_round, base=actor.base)
    load, save = (Path(name or "").expanduser().resolve() for name in (flags.load, flags.save))
    actor_load, actor_save = (Path(name or "").expanduser().resolve() for name in (actor_flags.load, actor_flags.save))
    goes_on_in_place = actor.resumed_round is not None and bool(flags.save) and actor_load == actor_save
    if flags.save:
        check_writable(save, "The critic's save")
        is_taken = "save" in actor_config.critic_values and latest_iteration(save) is not None and not goes_on_in_place
        if save == actor_save or is_taken:
            raise UsageError(f"The critic's save {save} is the actor's, or holds a checkpoint. Name another folder.")
    if (number := actor.resumed_round) is not None:
        roots = [actor_load / "critic", load]
        if goes_on_in_place:
            roots.insert(0, save)
        folders = [iteration_folder(root, number) for root in roots]
        if not (folder := next(filter(torch_dist_folder, folders), None)):
            raise UsageError(
                f"The run resumes after round {number}, and {folders[0].parent} holds no critic of that round. "
                "To start PPO from those weights with a fresh critic, give them as --ref-load."
            )
        policy = _check_adapters(folder, spec, actor.base) if actor.base else _checked(folder, spec)
        steps = None if flags.no_load_optim else _optimizer_steps(folder, config, spec)
        critic = replace(critic, policy=policy, optimizer_steps=steps, resumed_round=number)
        return replace(critic, policy_spec=actor.spec) if actor.base else critic
    if "load" in actor_config.critic_values and flags.load != flags.save:
        stored = torch_dist_folder(load)
        if actor.base:
            return replace(critic, policy=_check_adapters(stored or load, spec, actor.base), policy_spec=actor.spec)
        head = TorchDistIndex(stored).tensors.get(HEAD_WEIGHT) if stored else None
        if head and head.shape[0] == 1:
            return replace(critic, policy=_checked(load, spec))
        critic = replace(critic, policy=_checked(load, actor.spec))
    return replace(critic, policy_spec=actor.spec)


def resuming_from_save(config: Config, sources: ModelSources) -> Config:
    """Return the options with which a run that started from `sources` goes on from what it has saved since."""
    flags = config.checkpoint
    save = Path(str(flags.save)).expanduser()
    latest = latest_iteration(save)
    if not isinstance(latest, int) or iteration_folder(save, latest).resolve() == sources.policy.resolve():
        return config
    critic = config.for_critic().checkpoint
    critic_values = config.critic_values | {"no_load_optim": critic.no_save_optim}
    resumed = config.updated(load=flags.save, ckpt_step=None, start_rollout_id=None, no_load_optim=flags.no_save_optim)
    return resumed.model_copy(update={"critic_values": critic_values})


def first_round_of(config: Config) -> int:
    """Return the run's first round, without downloading a model."""
    return _first_round(config, _loaded_iteration(config))


def _first_round(config: Config, iteration: int | str | None) -> int:
    given = config.run.start_rollout_id
    return _round_after(iteration) if given is None else given


def _loaded_iteration(config: Config) -> int | str | None:
    flags = config.checkpoint
    if not flags.load:
        return None
    return latest_iteration(Path(flags.load).expanduser().absolute()) if flags.ckpt_step is None else flags.ckpt_step


def _round_after(iteration: int | str | None) -> int:
    return iteration + 1 if isinstance(iteration, int) else 0


def _holds_weights(folder: Path) -> bool:
    return torch_dist_folder(folder) is not None or ((folder / "config.json").is_file() and any(folder.glob("*model*")))


def _checked_policy(path: Path, spec: ModelSpec) -> Path:
    folder = torch_dist_folder(path)
    return folder if spec.lora and folder and holds_adapters(folder) else _checked(path, spec)


def _check_adapters(folder: Path, spec: ModelSpec, base: Base) -> Path:
    if not holds_adapters(folder):
        raise UsageError(
            f"{folder} holds no adapters, and under LoRA all else comes from {base.path}. "
            "To train adapters on other weights, give those as --ref-load."
        )
    check_adapters(folder, spec, base)
    return folder


def _checked(path: Path, spec: ModelSpec, is_described: bool = False) -> Path:
    if folder := torch_dist_folder(path):
        if holds_adapters(folder):
            raise UsageError(
                f"{folder} holds only LoRA adapters. Give it as --load, with the --lora-rank that it was trained "
                "with, or merge it with `slime convert-torch-dist-to-hf`."
            )
        TorchDistIndex(folder).check(spec)
        return folder
    HuggingFaceWeights(path, spec)
    if not is_described and (path / "config.json").is_file():  # else `spec` comes from this folder
        found = as_stored(load_spec(path), path)
        if found != spec:
            theirs, ours = found.flags(), replace(spec, max_position_embeddings=found.max_position_embeddings).flags()
            differences = (
                f"{name} {theirs.get(name)}, and --hf-checkpoint {ours[name]}"
                for name in ours
                if theirs.get(name) != ours[name]
            )
            raise UsageError(f"{path} has {next(differences, 'other layers')}. Name a model of its shape.")
    return path


def with_draft_folder(sources: ModelSources, config: Config, folder: Path) -> ModelSources:
    """Write a blank draft to `folder` if the run trains a new one, and return sources that name it."""
    if sources.draft_folder or not sources.draft:
        return sources
    size = config.draft.draft_vocab_size
    write_blank_draft(
        folder, new_draft_config(sources.spec, size), common_tokens(sources.hf_folder, size) if size else None
    )
    return replace(sources, draft_folder=folder, draft_is_blank=True)


def _optimizer_steps(folder: Path, config: Config, spec: ModelSpec) -> int:
    manifest = read_manifest(folder)
    if manifest is None or manifest.optimizer_steps is None:
        cause = "was saved without the optimizer" if manifest else "has another program's optimizer state"
        raise UsageError(f"{folder} {cause}. Add --no-load-optim to resume with a fresh optimizer.")
    if manifest.dtype != config.training.dtype:
        raise UsageError(
            f"{folder} was trained in {manifest.dtype}, and this run is in {config.training.dtype}. "
            f"Add {'--fp32' if manifest.dtype == 'float32' else '--bf16'}, or --no-load-optim for a fresh optimizer."
        )
    index = TorchDistIndex(folder)
    if spec.trains_tower and not (spec.lora or index.has_tower):
        raise UsageError(f"{folder} was trained without images. Add --no-load-optim to go on with a fresh optimizer.")
    index.check_files(list(index.tensors.values()))
    for weight in spec.trained_weights():
        state, corner = index.tensors.get(f"optimizer.state.exp_avg.{weight.key}"), weight.slices[0].stored_offset
        if not (state and state.overlapping(corner, (1,) * len(corner))):
            raise UsageError(
                f"{folder} has no optimizer state for {weight.name}, which was frozen then. "
                "Freeze the same parameters, or add --no-load-optim for a fresh optimizer."
            )
    return manifest.optimizer_steps


def _check_save_folder(save: Path, resumed_from: Path | None, iteration: int | str | None) -> None:
    check_writable(save, "--save")
    resumes_here = resumed_from is not None and resumed_from.resolve() == save.resolve() and iteration is not None
    if (
        latest_iteration(save) is None and len(list(save.glob("iter_*/.metadata"))) > 1
    ):  # one may be an interrupted first save
        raise UsageError(
            f"--save {save} holds checkpoints, but no latest_checkpointed_iteration.txt. "
            "Write the round to resume after in that file, or name another folder."
        )
    if latest_iteration(save) is not None and not resumes_here:
        raise UsageError(
            f"--save {save} already holds a checkpoint, which this run would replace. "
            f"Add --load {save} to resume from it, or name another folder."
        )


def _check_exports(config: Config, template: str, first_round: int, save: Path, read: list[Path]) -> None:
    in_use = [*read, save, save / "rollout", *([Path(config.run.run_dir).expanduser()] if config.run.run_dir else [])]
    later = (number for number in rounds_in_the_way(template, in_use) if number > first_round)
    for number in first_round, *sorted(later):
        final = export_path(template, number)
        check_destination(final, "--save-hf", [*in_use, iteration_folder(save, number)])
        refuse_foreign(final)
