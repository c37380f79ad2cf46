"""The corpora of one question and its answer."""

import json
import re
from ast import literal_eval

from benchmarks.sources.files import read_csv, read_json, read_jsonl
from benchmarks.sources.splitting import split_by

COMPETENCIES = (
    "Domínio da escrita formal",
    "Compreensão da proposta",
    "Seleção e organização dos argumentos",
    "Mecanismos linguísticos de coesão",
    "Proposta de intervenção",
)


def chat(question, answer, system=None):
    """An answer that is no string is written as JSON."""
    text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
    turns = {"system": system, "user": question, "assistant": text}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items() if content]}


def intents(source):
    for split, pattern in (("train", "train_*_full.json"), ("test", "validate_*.json")):
        for path in sorted(source.glob(f"2017-06-custom-intent-engines/*/{pattern}")):
            ((intent, requests),) = read_json(path).items()
            for request in requests:
                text = " ".join("".join(part["text"] for part in request["data"]).split())
                named = [part for part in request["data"] if "entity" in part]
                slots = [{"name": part["entity"], "value": " ".join(part["text"].split())} for part in named]
                if "\ufffd" not in text:
                    yield split, chat(text, {"intent": intent, "slots": slots}, "Extract the intent and slots as JSON.")


def essays(source):
    system = (
        f"Você é um corretor de redações do ENEM. Avalie a redação nas cinco competências ({'; '.join(COMPETENCIES)}), "
        "dando a cada uma a nota 0, 40, 80, 120, 160 ou 200. Responda apenas com um objeto JSON com as chaves "
        '"competencias" (nome e nota de cada uma) e "nota_final".'
    )
    themes = {row["id"]: _paragraphs(row["description"]) for row in read_csv(source / "essay-br/prompts.csv")}
    for name in ("development", "testing"):
        for row in read_csv(source / f"essay-br/splits/{name}.csv"):
            title = f"Título: {row['title'].strip()}\n\n" if row["title"].strip() else ""
            question = f"Proposta:\n{themes[row['prompt']]}\n\n{title}Redação:\n{_paragraphs(row['essay'])}"
            grades = zip(COMPETENCIES, json.loads(row["competence"]), strict=True)
            answer = {"competencias": [{"nome": name, "nota": grade} for name, grade in grades]}
            yield split_by(row["prompt"]), chat(question, answer | {"nota_final": int(row["score"])}, system)


def _paragraphs(cell):
    """Most cells hold a Python list, and some plain text."""
    paragraphs = literal_eval(cell) if cell.startswith("[") else cell.split("\n")
    return "\n".join(filter(None, (" ".join(each.split()) for each in paragraphs)))


def verdicts(source):
    system = 'Answer the question from the abstract. Reply in JSON with "decision" (yes, no or maybe) and "reason".'
    for article, row in read_json(source / "data/ori_pqal.json").items():
        abstract = "\n".join(map(": ".join, zip(row["LABELS"], row["CONTEXTS"], strict=True)))
        answer = {"decision": row["final_decision"], "reason": row["LONG_ANSWER"]}
        yield split_by(article), chat(f"{abstract}\n\nQuestion: {row['QUESTION']}", answer, system)


def stress_causes(source):
    system = "Name the cause of the writer's stress, and explain. Answer in JSON."
    for path in [
        *sorted(source.glob("train_data/complete_data/SAD/*.csv")),
        source / "test_data/test_complete/SAD.csv",
    ]:
        for row in read_csv(path):
            *asked, answered = row.values()  # The test file has the post and the question in one column.
            post = "".join(asked).removeprefix("Post:").rpartition("Question:")[0].strip()
            cause, _, reasoning = answered.partition("Reasoning:")
            answer = {"cause": cause.strip(" ."), "reasoning": reasoning.strip()}
            yield split_by(post), chat(post, answer, system)


def sql(source):
    splits = {"train": "train", "dev": "train", "test": "test"}
    for query in read_json(source / "data/advising.json"):
        usual = {variable["name"]: variable["example"] for variable in query["variables"]}
        for question in query["sentences"]:
            values = usual | {name: value for name, value in question["variables"].items() if value}
            if question["question-split"] in splits:
                row = chat(_filled(question["text"], values), _filled(query["sql"][0], values))
                yield splits[question["question-split"]], row


def _filled(text, values):
    return re.sub(r"\w+", lambda word: values.get(word[0], word[0]), text)


def math(source):
    for split in ("train", "test"):
        for row in read_jsonl(source / f"grade_school_math/data/{split}.jsonl"):
            yield split, chat(row["question"], row["answer"])


def word_problems(source):
    for name in ("SVAMP", "MultiArith", "AddSub", "SingleEq"):
        for row in read_json(source / "dataset" / name / "test.json"):
            question = " ".join(row["instruction"].split())
            yield split_by(question), chat(question, row["output"].strip().removeprefix("A:").strip())
