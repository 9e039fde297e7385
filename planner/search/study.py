"""The Optuna study over meshes and pass toggles. It is stored, so it resumes and can be shared."""

import hashlib
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from autopar.errors import AutoparError
from autopar.ir.mesh import ProcessMesh
from autopar.planner.search.score import Scored
from autopar.planner.search.space import BUCKET_MB, DEGREE, MICRO_BATCHES, VIRTUAL, Settings, Space

Objective = Callable[[ProcessMesh, Settings], Scored | None]  # None prunes the trial.
_ORDERED = (MICRO_BATCHES, DEGREE, VIRTUAL, BUCKET_MB)


def study_name(*inputs: Any) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def _ordered(toggle: str, values: list[Any]) -> list[Any]:
    return sorted(values, key=lambda v: v or 1 << 30) if toggle in _ORDERED else values


def _propose(space: Space, trial: optuna.Trial) -> tuple[ProcessMesh, dict[str, Any]]:
    """Valid values differ from mesh to mesh, so a toggle is proposed as a place among them."""
    meshes = {str(mesh): mesh for mesh in space.meshes}
    mesh = meshes[str(trial.suggest_categorical("mesh", list(meshes)))]
    chosen: dict[str, Any] = {}
    for toggle in space.toggles:
        values = _ordered(toggle, space.values(toggle, mesh, chosen))
        place = trial.suggest_float(toggle, 0, 1) if toggle not in space.pinned else 0
        chosen[toggle] = values[min(int(place * len(values)), len(values) - 1)]
    return mesh, chosen


def _parameters(space: Space, scored: Scored) -> dict[str, Any]:
    mesh, settings = scored.candidate.mesh, scored.candidate.settings
    parameters: dict[str, Any] = {"mesh": str(mesh)}
    for toggle in (toggle for toggle in space.toggles if toggle not in space.pinned):
        values = _ordered(toggle, space.values(toggle, mesh, settings))
        parameters[toggle] = (values.index(settings[toggle]) + 0.5) / len(values)
    return parameters


def _open(path: Path | None, name: str) -> optuna.Study:
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        storage = JournalStorage(JournalFileBackend(str(path))) if path else None
        return optuna.create_study(
            storage=storage,
            study_name=name,
            directions=["minimize", "minimize"],
            load_if_exists=True,
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise AutoparError(
            f"cannot open the study {path} ({error}). Delete it, or choose another --out."
        ) from None


def _has_trial(study: optuna.Study, parameters: dict[str, Any]) -> bool:
    """One that was interrupted does not count."""
    trials = study.get_trials(deepcopy=False)
    asked = (t.system_attrs.get("fixed_params") for t in trials if t.state != TrialState.FAIL)
    return parameters in asked


def _run_trial(study: optuna.Study, space: Space, objective: Objective) -> None:
    trial = study.ask()
    try:
        mesh, toggles = _propose(space, trial)
        trial.set_user_attr("toggles", toggles)
        scored = objective(mesh, toggles)
    except KeyboardInterrupt:
        study.tell(trial, state=TrialState.FAIL)
        raise
    if scored is None:
        study.tell(trial, state=TrialState.PRUNED)
    else:
        study.tell(trial, [scored.time_s, scored.memory_bytes])


def run_study(
    space: Space,
    objective: Objective,
    starts: Iterable[Scored],
    trials: int,
    seed: int,
    path: Path | None,
    name: str,
    stop: Callable[[], bool],
) -> tuple[int, int]:
    """Run until the study holds `trials` finished ones. Returns that count, and how many it had."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = _open(path, name)
    meshes = {str(mesh): mesh for mesh in space.meshes}

    def finished() -> list[optuna.trial.FrozenTrial]:
        return study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))

    def replay_front() -> None:
        for trial in study.best_trials:
            objective(meshes[trial.params["mesh"]], trial.user_attrs["toggles"])

    resumed = len(finished())
    replay_front()
    queued = [_parameters(space, scored) for scored in starts]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        while (done := len(finished())) < trials and not stop():
            if done < len(queued) and not _has_trial(study, queued[done]):
                study.enqueue_trial(queued[done])
            # Seeded by its place, so that a resumed study goes on as an unbroken one, and
            # processes that share it draw different trials.
            running = len(study.get_trials(deepcopy=False, states=(TrialState.RUNNING,)))
            study.sampler = optuna.samplers.TPESampler(
                seed=hash((seed, done + running)) % 2**32, n_startup_trials=16, multivariate=True
            )
            _run_trial(study, space, objective)
    replay_front()  # Other processes may have added to it.
    return len(finished()), resumed
