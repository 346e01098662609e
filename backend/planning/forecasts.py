"""What has been measured of each model, kept by all that decides its memory."""

import hashlib
import json
import math
import time
from dataclasses import astuple, replace

from sqlalchemy import Connection, delete
from sqlmodel import col, select

from .. import wire
from ..common.units import MB
from ..errors import BadRequest
from ..store.database import Database
from ..store.tables import MemoryProfile, Run
from ..wire.costs import Costs, KvCosts, PrefillProgress, Reading
from ..wire.messages import Message
from . import memory, rates
from .forecast import Forecast
from .launch import Launch
from .shape import FULL, Shape, shape_of

# With those of the SSD cache's identity, the settings under which readings are kept apart.
FURTHER_SETTINGS = ("prefix_cache", "ssd_cache", "speculation", "draft_model", "draft_tokens")
MOST_READINGS = 96
# A reading replaces one whose lengths are within this factor.
ALIKE_RATIO = 1.5
# The head sizes for which MLX always fuses attention on Metal.
FUSED_HEAD_SIZES = (64, 72, 80, 96, 128)
LOADED_DEVIATION_BYTES = 15 * MB
UNLOADED_DEVIATION_BYTES = 100 * MB


class Forecasts:
    def __init__(self, database: Database) -> None:
        self._profiles = {row.id: row for row in database.all(select(MemoryProfile))}

    def of(self, launch: Launch, earlier: Run | None = None) -> Forecast:
        """`earlier` is the model's last run, which may know its loaded size and its attention.

        For a group, it is the forecast for each rank.
        """
        if not launch.model.generates:
            raise BadRequest(
                Message("{model} does not generate, so it has no forecast.", model=launch.model.id),
                "model",
            )
        return forecast_of(launch, self._profiles.get(_identity(launch)), earlier)

    def note_load(self, launch: Launch, loaded_bytes: int, kv: wire.KvSize | None) -> MemoryProfile:
        """Returns the row to store. Earlier readings move with the loaded size."""
        identity = _identity(launch)
        old = self._profiles.get(identity)
        readings = []
        if old:
            shift = loaded_bytes - old.loaded_bytes
            readings = [[*reading[:-1], reading[-1] + shift] for reading in old.readings]
        self._profiles[identity] = profile = MemoryProfile(
            id=identity,
            model=launch.model.id,
            updated_at=time.time(),
            loaded_bytes=loaded_bytes,
            kv_bytes_per_token=kv.bytes_per_token if kv else None,
            kv_fixed_bytes=kv.fixed_bytes if kv else None,
            readings=readings,
        )
        return profile

    def learn(self, launch: Launch, new: list[Reading]) -> MemoryProfile | None:
        """Returns the row to store, if the load has been noted."""
        profile = self._profiles.get(_identity(launch))
        if profile is None:
            return None
        by_kind = {_kind(reading): reading for reading in _readings(profile)}
        for reading in new:
            by_kind.pop(_kind(reading), None)
            by_kind[_kind(reading)] = reading
        # Of too many, the oldest go, but never those of the longest prompts.
        kept = list(by_kind.values())
        longest = sorted(kept, key=lambda reading: reading.prefill.position)[-MOST_READINGS // 3 :]
        surplus = [one for one in kept if one not in longest][: max(0, len(kept) - MOST_READINGS)]
        profile.updated_at = time.time()
        profile.readings = [
            [*astuple(reading.prefill), reading.peak_bytes]
            for reading in kept
            if reading not in surplus
        ]
        return profile

    def forget(self, model_id: str) -> None:
        self._profiles = {key: row for key, row in self._profiles.items() if row.model != model_id}


def forecast_of(
    launch: Launch, profile: MemoryProfile | None = None, earlier: Run | None = None
) -> Forecast:
    """Without a profile, it is from the model's config alone."""
    settings = launch.settings
    shape = shape_of(launch.model).for_one_of(1 + len(launch.machines))
    loaded = profile.loaded_bytes if profile else launch.rank_estimate(earlier)
    deviation = LOADED_DEVIATION_BYTES if profile else UNLOADED_DEVIATION_BYTES
    readings = _readings(profile) if profile else []
    value_bytes = _value_bytes(launch)
    kv = _kv_costs(launch, shape, profile)
    has_our_cache = launch.runs_loop and settings.prefix_cache
    fused_from = _fused_from(launch, shape, earlier)
    score_bytes = shape.heads * value_bytes
    fused = [one.prefill for one in readings if one.prefill.largest_step >= fused_from]
    belief = rates.from_shape(
        shape,
        kv,
        value_bytes=value_bytes,
        is_fused=bool(fused_from) or _is_fused(launch, shape),
        grows_by_copying=not has_our_cache,
        loaded=loaded,
        loaded_deviation=deviation + 0.01 * loaded,
    ).after(
        readings if has_our_cache else _without_first_steps(readings),
        kv,
        lambda prefill: score_bytes * prefill.scores * (prefill.largest_step < fused_from),
    )
    costs = Costs(
        kv=kv,
        rates=belief.rates(),
        prefix_cache=has_our_cache,
        ssd_cache=has_our_cache and settings.ssd_cache,
        unfused_score_bytes=score_bytes,
        scores_seen=max((prefill.scores for prefill in fused), default=min(1, len(readings))),
        fused_from=fused_from,
    )
    return Forecast(
        costs=costs,
        belief=belief,
        loaded_bytes=loaded,
        step=settings.prefill_step_size,
        adapts=launch.runs_loop,
        context_length=launch.context_length,
        longest_seen=max((reading.prefill.tokens for reading in readings), default=0),
    )


def delete_stored(db: Connection, model_id: str) -> None:
    db.execute(delete(MemoryProfile).where(col(MemoryProfile.model) == model_id))


def _identity(launch: Launch) -> str:
    """The prefill step is not part of it: the rates hold for any step."""
    settings = launch.settings
    further = {name: getattr(settings, name) for name in FURTHER_SETTINGS if settings.matters(name)}
    if launch.machines:
        further["ranks"] = 1 + len(launch.machines)
    return hashlib.sha256(json.dumps(launch.cache_identity() | further).encode()).hexdigest()[:16]


def _readings(profile: MemoryProfile) -> list[Reading]:
    return [Reading(PrefillProgress(*figures[:-1]), figures[-1]) for figures in profile.readings]


def _has_scores_at_any_step(launch: Launch, shape: Shape) -> bool:
    """Over quantized or latent KV, the engine computes the scores itself."""
    return bool(launch.settings.kv_bits or shape.expanded_values)


def _fused_from(launch: Launch, shape: Shape, earlier: Run | None) -> int:
    if earlier is None or earlier.fingerprint != launch.fingerprint:
        return 0
    if _has_scores_at_any_step(launch, shape):
        return 0
    return int(earlier.facts.get("kv", {}).get("fused_from", 0))


def _without_first_steps(readings: list[Reading]) -> list[Reading]:
    """A first step has no rows to copy. The rise to the second would pass for a cost of each token.

    A prompt that took only one step keeps its reading, since it has no other.
    """

    def is_first_of_several(prefill: PrefillProgress) -> bool:
        return prefill.position == prefill.largest_step < prefill.tokens - 1

    return [reading for reading in readings if not is_first_of_several(reading.prefill)]


def _kind(reading: Reading) -> tuple[int, ...]:
    prefill = reading.prefill
    lengths = (prefill.tokens, prefill.uncached, prefill.position, prefill.largest_step)
    return tuple(round(math.log(max(64, length), ALIKE_RATIO)) for length in lengths)


def _value_bytes(launch: Launch) -> int:
    return 4 if launch.is_float32_on_cpu or launch.model.dtype == "f32" else 2


def _is_fused(launch: Launch, shape: Shape) -> bool:
    if _has_scores_at_any_step(launch, shape):
        return False
    return shape.head_size in FUSED_HEAD_SIZES if memory.ON_MACOS else launch.is_float32_on_cpu


def _kv_costs(launch: Launch, shape: Shape, profile: MemoryProfile | None) -> KvCosts:
    settings, value_bytes = launch.settings, _value_bytes(launch)
    kv = KvCosts(
        bytes_per_token=shape.kv_bytes_per_token(value_bytes, settings),
        unquantized_below=settings.kv_start if settings.kv_bits else 0,
        unquantized_bytes_per_token=shape.kv_bytes_per_token(value_bytes),
        growing_layers=max(1, shape.layers.count(FULL)),
        unpacks_batches=bool(settings.kv_bits) and settings.kv_scheme == "turboquant",
        fixed_bytes=shape.fixed_bytes(value_bytes),
        window=shape.window,
    )
    if profile is None or profile.kv_bytes_per_token is None:
        return kv
    # If the configuration was misread, that holds for unquantized rows too.
    correction = profile.kv_bytes_per_token / kv.bytes_per_token if kv.bytes_per_token else 1
    return replace(
        kv,
        bytes_per_token=profile.kv_bytes_per_token,
        unquantized_bytes_per_token=correction * kv.unquantized_bytes_per_token,
        fixed_bytes=profile.kv_fixed_bytes or 0,
    )
