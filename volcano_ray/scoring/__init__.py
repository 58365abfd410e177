"""What the benchmarks share: joining answers, judging, statistics and comparison."""

SUMMARY_FORMAT = 1
SCORES_FILE = "scores.jsonl"
CASES_FILE = "cases.jsonl"
REPORT_FILE = "report.html"
