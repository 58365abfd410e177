"""Large inputs in small: chunks of a few rows, and a run's steps with no Ray and no model."""

from itertools import islice

from tests.support.runs import save_part
from volcano_ray import MethodSettings, ModelSettings, SampleError
from volcano_ray.batch.blocks import Reader
from volcano_ray.core.images import load_image
from volcano_ray.core.sample import Outcome
from volcano_ray.data import user_input
from volcano_ray.runs import identity, resume
from volcano_ray.runs.folder import RunFolder
from volcano_ray.runtime.grouping import BlockSize

MODEL = ModelSettings(model="m", endpoint="http://127.0.0.1:18765")
METHOD = MethodSettings(mode="direct")


def small_chunks(monkeypatch, rows=5, size=2**30):
    for name in ("_FIRST_CHUNK", "_LATER_CHUNKS"):
        monkeypatch.setattr(user_input, name, user_input._Limits(rows, size))


def echo_rows(out, *inputs, blocks=None, method=METHOD, with_digest=False, **options):
    """Resumes, answers up to `blocks` blocks with their own questions, and gives those rows."""
    source = user_input.UserInput(*map(str, inputs), **options)
    head, folder, asked = next(source.chunks()), RunFolder(str(out)), []
    manifest = identity.describe("run", MODEL, method, source, head)
    with folder.locked():
        backlog = resume.reopen(folder, manifest, source, head)
        if with_digest:
            manifest["input"]["digest"] = source.digest()
            folder.write_manifest(manifest)
        reader = Reader(source, backlog, None if head.end else head)
        for label, samples in islice(reader.blocks(BlockSize(2)), blocks):
            save_part(folder, label.chunk, samples, list(map(_echo, samples.values())))
            asked += samples
    return asked


def _echo(sample):
    try:
        digests = tuple(image.digest for image in sample.conversation(load_image).images)
    except SampleError as error:
        return Outcome(error=str(error))
    return Outcome(sample.messages[-1].text, None, {"truncated": [], "usage": {}}, digests)
