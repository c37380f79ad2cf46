from vocabx_hf.cli.flags import AsJson, BuildRequest, takes_build_request
from vocabx_hf.cli.printing import print_result, print_tables
from vocabx_hf.errors import VocabXError
from vocabx_hf.options import VocabXConfig
from vocabx_hf.registry import CONTROL
from vocabx_hf.report import Report


@takes_build_request
def analyze(request: BuildRequest, as_json: AsJson = False) -> None:
    """Show what would be saved and protected. For an adapted model, show how it fits the data."""
    from vocabx_hf.vocabulary.route import advise

    report = _drift(request)
    if report is None:
        report = request.learn().report
        report.route = advise(report, request.config.rules.min_examples)
    if not as_json:
        if report.route:
            print(report.route["advice"], end="\n\n")
        print_tables(report)
    print_result(report, as_json)


def _drift(request: BuildRequest) -> Report | None:
    from vocabx_hf.tokenizer.loading import load_tokenizer, stored_report
    from vocabx_hf.vocabulary.drift import measure_drift

    report = stored_report(request.model)
    if report and report.options["method"] != CONTROL:
        if request.config != VocabXConfig():
            raise VocabXError(
                f"{request.model} is adapted already, so the options would have no effect. Name its base."
            )
        request.data.renderer = None  # It would load the model as a base.
        report.forget_measurements()
        quoting = measure_drift(report, load_tokenizer(request.model), request.data)
        report.warnings += quoting
        return report
    return None
