from vocabx_hf.cli.flags import AsJson, Job, takes_job
from vocabx_hf.cli.printing import print_result, print_tables


@takes_job
def analyze(job: Job, as_json: AsJson = False) -> None:
    """Show what would be saved and what would be protected. Writes nothing."""
    report = job.learn()[1].vocabx_report
    if not as_json:
        print_tables(report)
    print_result(report, as_json)
