"""What the benchmarks share: answers, judging and statistics. A user's task imports these."""

from volcano_ray.core.sample import Sample
from volcano_ray.data.questions import Questions
from volcano_ray.data.tables import read_rows
from volcano_ray.eval.scoring.statistics import Unit, ratio
from volcano_ray.eval.scoring.task import Task, need

__all__ = ["Questions", "Sample", "Task", "Unit", "need", "ratio", "read_rows"]
