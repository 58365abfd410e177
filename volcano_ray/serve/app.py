"""Puts the two deployments together, and sizes them for the cluster."""

import os
from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.serve import Application

from volcano_ray.core.errors import InputError
from volcano_ray.core.settings import ModelSettings, take
from volcano_ray.runtime.keys import Keys
from volcano_ray.runtime.nodes import SharedPaths
from volcano_ray.runtime.pool import Pool, plan_pool
from volcano_ray.runtime.served import MODEL_DEPLOYMENT, Served
from volcano_ray.serve.api import Api, routes
from volcano_ray.serve.gate import Gate
from volcano_ray.serve.model import Model
from volcano_ray.serve.modes import Modes
from volcano_ray.serve.settings import API_KEY_VARIABLE, ServeSettings

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_QUIET = {"enable_access_log": False}
_MOST_AT_THE_DOOR = 100_000  # the model's queue refuses long before this


def build(arguments: Mapping[str, Any]) -> Application:
    """Makes the Serve application.

    For a Serve config, whose `args` are the flags of `serve`, with underscores.
    """
    given = dict(arguments)
    model, settings = take(ModelSettings, given), take(ServeSettings, given)
    modes = Modes(**given)
    return application(plan(model, settings), modes, settings, os.environ.get(API_KEY_VARIABLE))


def plan(model: ModelSettings, settings: ServeSettings) -> Pool:
    if model.endpoint:
        raise InputError("`serve` runs a local model: drop --endpoint")
    least = settings.replicas or settings.min_replicas or 1
    if settings.max_replicas and settings.max_replicas < least:
        raise InputError("--max-replicas is less than --min-replicas")
    return plan_pool(model, settings.replicas or settings.max_replicas, least=least)


def application(pool: Pool, modes: Modes, settings: ServeSettings, key: str | None) -> Application:
    modes.serve(pool.model)
    online = settings.max_requests or (256 if pool.gpus else 64)
    blocks = min(pool.blocks_at_once, online)
    least = pool.least if settings.min_replicas is None else settings.min_replicas
    scaling = {
        "min_replicas": least,
        "initial_replicas": pool.least,
        "max_replicas": pool.most,
        "target_ongoing_requests": max(1, online // 4),
        "upscale_delay_s": 5,
        "downscale_delay_s": settings.scale_down_after,
        "metrics_interval_s": 5,
        "look_back_period_s": 15,
    }
    paths = SharedPaths.among(pool.model, ())
    paths.check_on_nodes(with_gpu=pool.gpus > 0)
    model = serve.deployment(
        name=MODEL_DEPLOYMENT,
        autoscaling_config=scaling,
        max_ongoing_requests=online + blocks,
        max_queued_requests=settings.max_queued,
        request_router_config={"request_router_class": _ROUTER},
        ray_actor_options={
            "num_cpus": pool.cpus,
            "num_gpus": pool.gpus,
            "label_selector": pool.labels or {},
        },
        max_constructor_retry_count=3,
        health_check_period_s=5,
        graceful_shutdown_timeout_s=120,  # for the answers under way when it scales down
        logging_config=_QUIET,
    )(Model).bind(pool.model, Keys.of(pool.model), paths, blocks)
    return serve.deployment(
        max_ongoing_requests=_MOST_AT_THE_DOOR,
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
        logging_config=_QUIET,
    )(serve.ingress(routes)(Api)).bind(
        model, Served(pool.model, pool.most), modes, settings, Gate(key)
    )
