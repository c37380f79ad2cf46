from vocabx_hf.cli.flags import AsJson, BuildRequest, Output, Overwrite, takes_build_request
from vocabx_hf.cli.printing import print_result
from vocabx_hf.folders.guards import check_not_base, staged


@takes_build_request
def build(request: BuildRequest, output: Output, overwrite: Overwrite = False, as_json: AsJson = False) -> None:
    """Write the new tokenizer and its report. The model's folder may hold only a tokenizer."""
    check_not_base(output, request.model)
    with staged(output, overwrite, makes_model=False) as folder:
        from vocabx_hf.publish.licences import copy_licences
        from vocabx_hf.publish.rendering import write_report

        vocabulary = request.learn()
        vocabulary.tokenizer.save_pretrained(folder)
        copy_licences(request.model, folder, output)
        write_report(vocabulary.report, folder)
    print_result(vocabulary.report, as_json)
