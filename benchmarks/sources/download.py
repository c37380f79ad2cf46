"""Make the corpora from their public sources, at fixed commits. It needs git and pip."""

import subprocess
import sys
from pathlib import Path

from benchmarks.sources import chats, dialogues, texts
from benchmarks.sources.splitting import write

SCHEMA_GUIDED = "google-research-datasets/dstc8-schema-guided-dialogue@e852981ae34990f4358979625854259302feaa78"
# Each corpus's reader, and the GitHub repository that it reads.
CORPORA = {
    "intents": (chats.intents, "sonos/nlu-benchmark@b86ac7f1577868c42158d0dec77db50956046696"),
    "essays_pt": (chats.essays, "rafaelanchieta/essay@31e502ff3075e182cdda2560a767be65db677fa5"),
    "verdicts": (chats.verdicts, "pubmedqa/pubmedqa@1cbae8e92f72f20c8d3747cbb3bf5bc53554d997"),
    "stress_causes": (chats.stress_causes, "SteveKGYang/MentalLLaMA@42cd29dfb91092843daae53ec162c75605d753ff"),
    "sql": (chats.sql, "jkkummerfeld/text2sql-data@5050bad2309a93636ea4788d3660c9202bf11e0e"),
    "math": (chats.math, "openai/grade-school-math@3101c7d5072418e28b9008a6636bde82a006892c"),
    "word_problems": (chats.word_problems, "AGI-Edgerunners/LLM-Adapters@816657208af4db747803f87ba40a4c71383fed7a"),
    "many_tools": (dialogues.many_tools, "fairyshine/Seal-Tools@ce753ecd60ed08dd376984035de531ab8421f1c6"),
    "tool_calls": (dialogues.tool_calls, SCHEMA_GUIDED),
    "replies": (dialogues.replies, SCHEMA_GUIDED),
    "contracts": (
        texts.contracts,
        "maastrichtlawtech/law3027-advanced-legal-analytics@77c8f5a3cc2e6e5e3793b43f84a3bc097a414f9e",
    ),
    "medical": (texts.medical, "jayded/evidence-inference@b9831b6c59b52ac2d277f757d413ececf0949a8d"),
    "science": (texts.science, "WING-NUS/scisumm-corpus@1dd68e44df5c94cc767cc301cd04e61c52e4bf68"),
    "news": (texts.news, "Arthur-sauvage/Reuter@d0a779dd9cc078074c4185f1cac45e5a840a124c"),
    "news_open": (texts.news_open, "vanatteveldt/wikinews@347254178bf343f3801aac1d03c41cc09c35decb"),
    "python_code": (texts.python_code, None),
}


def downloaded(source, downloads):
    """The folder of `owner/name@commit`, or with None of the Python libraries."""
    folder = Path(downloads, (source or "python").replace("/", "+"))
    if folder.exists():
        return folder
    partial = folder.with_name(f"{folder.name}.partial")
    if source:
        repository, commit = source.split("@")
        subprocess.run(["git", "init", "--quiet", partial], check=True)
        subprocess.run(
            ["git", "fetch", "--depth=1", f"https://github.com/{repository}", commit], cwd=partial, check=True
        )
        subprocess.run(["git", "checkout", "--quiet", commit], cwd=partial, check=True)
    else:
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--upgrade", "--target", partial]
        subprocess.run([*pip, *(f"{name}=={version}" for name, version in texts.LIBRARIES.items())], check=True)
    return partial.rename(folder)


def make_corpora(downloads, corpora, names):
    """Each source is fetched into `downloads`, unless it is there. Without names, every corpus is made."""
    for name in names or CORPORA:
        read, source = CORPORA[name]
        n_rows = write(Path(corpora, name), read(downloaded(source, downloads)))
        print(f"{name}: {n_rows['train']:,} to train and {n_rows['test']:,} to test", flush=True)
