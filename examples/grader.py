"""A grader that writes a grade and a comment for each of three criteria. Usage: python grader.py MODEL OUTPUT_DIR

The reports and the comments are made up here from stock phrases, so they repeat more than a real grader's do.
"""

import json
import random
import sys

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from vocabx_hf import VocabXCallback

TOPICS = ("the bean plants", "the pendulum", "the salt solution", "the paper bridge", "the ice cubes", "the magnet")
# For each criterion and grade: what the pupil wrote, and what the grader may say of it.
RUBRIC = {
    "method": [
        ("We tried some things with {}.", ("does not say what was done with {}", "gives no steps for {}")),
        ("We measured {} once.", ("measures {} only once", "needs more than one trial of {}")),
        ("We measured {} five times.", ("repeats the measurement of {}", "tests {} often enough to be trusted")),
    ],
    "results": [
        ("It went well.", ("reports no result for {}", "leaves the reader to guess what happened to {}")),
        ("The numbers went up.", ("describes the trend of {} without figures", "should give the figures for {}")),
        ("The table lists each number.", ("sets out the figures for {} clearly", "records every result for {}")),
    ],
    "conclusion": [
        ("That was fun.", ("draws no conclusion about {}", "ends without an answer about {}")),
        ("So we were right.", ("claims an answer about {} without evidence", "should tie its claim to {}")),
        ("The rise shows that we were right.", ("argues from the results for {}", "supports its claim about {}")),
    ],
}


def example(generator):
    topic, sentences, grades = generator.choice(TOPICS), [], []
    for criterion, levels in RUBRIC.items():
        grade = generator.randrange(len(levels))
        sentence, comments = levels[grade]
        sentences.append(sentence.format(topic))
        comment = f"{generator.choice(('The report', 'This write-up'))} {generator.choice(comments).format(topic)}."
        grades.append({"criterion": criterion, "grade": grade, "comment": comment})
    report = f"Report {generator.randrange(10_000)}. {' '.join(sentences)}"
    return {
        "prompt": [{"role": "user", "content": report}],
        "completion": [{"role": "assistant", "content": json.dumps({"grades": grades})}],
    }


model, output = sys.argv[1:]
generator, gpu = random.Random(0), torch.cuda.is_available()
examples = [example(generator) for _ in range(430)]
SFTTrainer(
    model=model,
    train_dataset=Dataset.from_list(examples[:400]),
    eval_dataset=Dataset.from_list(examples[400:]),
    args=SFTConfig(output, num_train_epochs=1, learning_rate=3e-4, bf16=gpu, use_cpu=not gpu),
    callbacks=[VocabXCallback()],  # The added line.
).train()
