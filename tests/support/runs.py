"""Run folders with chosen traces, scored and written by the product's own code."""

import uuid
from dataclasses import asdict

from volcano_ray import MethodSettings, ModelSettings
from volcano_ray.core.sample import Outcome
from volcano_ray.data.chunks import Chunk, Position
from volcano_ray.eval.scoring.answers import by_variant, swept
from volcano_ray.eval.scoring.evaluation import evaluate
from volcano_ray.eval.scoring.task import Sources
from volcano_ray.eval.tasks import task_class
from volcano_ray.report.source import recorded
from volcano_ray.runs.answers import write_answers
from volcano_ray.runs.folder import RunFolder
from volcano_ray.runs.index import Index
from volcano_ray.runs.parts import encode_part, image_stamp, part_name


def looped(initial, *revisions, kept=None, feedback="Look again."):
    """A trace in which each of `revisions` is accepted, and then `kept` is not."""
    decided = [*((each, "accepted") for each in revisions), *([(kept, "kept")] if kept else [])]
    rounds = [{"feedback": feedback, "revision": r, "decision": d, "votes": []} for r, d in decided]
    return {"mode": "volcano", "initial": initial, "rounds": rounds}


def outcome_of(trace):
    if trace is None:
        return Outcome(error="image not found")
    accepted = [r["revision"] for r in trace.get("rounds", ()) if r["decision"] == "accepted"]
    trace = {"truncated": [], "usage": {}, "stop": "kept"} | trace
    return Outcome([trace.get("initial") or "".join(trace["tokens"]), *accepted][-1], None, trace)


def save_part(folder, chunk, samples, outcomes):
    stamps = {image: image_stamp(image) for each in samples.values() for image in each.images}
    folder.write(part_name(chunk, uuid.uuid4().hex), [encode_part(samples, outcomes, stamps, 1.0)])


def saved_run(path, name, sources, traces, *, betas=(), grader=None, **model):
    task = task_class(name)(Sources(**{key: str(value) for key, value in sources.items()}))
    samples = task.read(with_images=False).samples
    asked, outcomes = (
        swept(samples, [{"beta": b} for b in betas]) or samples,
        list(map(outcome_of, traces)),
    )
    folder = RunFolder(str(path))
    folder.write_manifest({"method_version": 2})
    chunk = Chunk(Position(), None, asked, [""] * len(asked), [0] * len(asked))
    Index(str(path)).record(chunk)
    save_part(folder, 0, dict(enumerate(asked)), outcomes)
    write_answers(str(path))
    summary = {"task": name, "samples": len(asked), "failed": traces.count(None), "usage": {}}
    summary |= {"timings": {"run_seconds": 2.0}, "source": recorded(sources)}
    summary["settings"] = asdict(ModelSettings(**model)) | MethodSettings(mode="volcano").recorded()
    folder.write_summary(
        summary | evaluate(task, samples, by_variant(asked, outcomes), grader).save(folder)
    )
    return path
