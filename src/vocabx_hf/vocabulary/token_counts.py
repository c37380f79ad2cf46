"""Encode held-out examples with both tokenizers, and count what changed."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from tokenizers import Tokenizer

from vocabx_hf.corpus.documents import Document, DocumentStore, Span
from vocabx_hf.prices import ROLES, Prices, cost
from vocabx_hf.progress import track
from vocabx_hf.protection.keys import Protections
from vocabx_hf.report import sections
from vocabx_hf.tokenizer.base import BaseBpe
from vocabx_hf.tokenizer.byte_level import FALLBACK_BYTE
from vocabx_hf.tokenizer.checks import spans_of
from vocabx_hf.tokenizer.loading import untruncated
from vocabx_hf.vocabulary.kernels import Array

_BATCH_BYTES = 1 << 19
# The base encodes this much while the vocabulary is learnt, and keeps it in memory.
_AHEAD_BYTES = 8 << 20
Texts = tuple[str, ...]

# Each says that an order has not come, and asks when it will.
_REQUESTS = {
    "Arabic": "مرحبا، طلبت كتابين في الأسبوع الماضي ولم يصل الطلب حتى الآن. "
    "هل يمكنكم إخباري بموعد التوصيل؟ شكرا لمساعدتكم.",
    "Chinese": "你好，我上个星期订了两本书，但是到现在还没有收到。"
    "请问什么时候可以送到？如果没有库存，我想申请退款。谢谢你的帮助。",
    "Cyrillic": "Здравствуйте! На прошлой неделе я заказал две книги, но заказ до сих пор не пришёл. "
    "Когда его доставят? Спасибо за помощь.",
    "Devanagari": "नमस्ते, मैंने पिछले हफ्ते दो किताबें मंगाई थीं, लेकिन वे अभी तक नहीं आईं। क्या आप बता सकते हैं कि वे कब पहुंचेंगी? धन्यवाद।",
    "Japanese": "こんにちは。先週、本を二冊注文しましたが、まだ届いていません。"
    "いつごろ配達されるか教えていただけますか。よろしくお願いします。",
    "Korean": "안녕하세요. 지난주에 책 두 권을 주문했는데 아직 도착하지 않았습니다. "
    "언제 배송되는지 알려 주시겠습니까? 감사합니다.",
    "Thai": "สวัสดีครับ ผมสั่งหนังสือสองเล่มเมื่อสัปดาห์ที่แล้ว แต่ยังไม่ได้รับสินค้า ไม่ทราบว่าจะจัดส่งเมื่อไร ขอบคุณครับ",
}


@dataclass
class TokenCounts:
    before: Counter[str] = field(default_factory=Counter)
    after: Counter[str] = field(default_factory=Counter)
    saved: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Tokens saved by (role, kind of new token)."""
    exceptions: Counter[str] = field(default_factory=Counter)
    generated: list[tuple[int, int]] = field(default_factory=list)
    """Each example's answer tokens, or all those of a plain text, before and after."""

    def total(self) -> sections.Pair:
        return pair(self.before.total(), self.after.total())

    def fields(self) -> dict[str, sections.Pair]:
        return {role: pair(self.before[role], self.after[role]) for role in ROLES if self.before[role]}

    def costs(self, prices: Prices, head_factor: float | None) -> tuple[float, float]:
        return cost(self.before, prices), cost(self.after, prices, 1 if head_factor is None else head_factor)


def pair(before: float, after: float) -> sections.Pair:
    return {"before": round(before), "after": round(after)}


class BaseEncoder(AbstractContextManager["BaseEncoder"]):
    """The examples to measure on. The base starts on their plain text at once, in a thread, while the caller learns."""

    def __init__(self, documents: DocumentStore, base: BaseBpe) -> None:
        self.documents, self.base, self.tokenizer = documents, base, untruncated(base.tokenizer)
        self._pool = ThreadPoolExecutor(1)
        self._encoder = _PlainEncoder(self.tokenizer, base.byte_level)
        self._started: dict[Texts, Future[tuple[Array, Array]]] = {}
        for batch in in_batches(documents.head(_AHEAD_BYTES), shown=False):
            texts = tuple(document.text for document in batch)
            if all(document.is_plain for document in batch):
                self._started[texts] = self.encode(texts)
            if len(self._started) * _BATCH_BYTES >= _AHEAD_BYTES:  # One example may be far longer.
                break

    def encode(self, texts: Texts) -> Future[tuple[Array, Array]]:
        return self._started.pop(texts, None) or self._pool.submit(self._encoder.encode, texts)

    def wait(self) -> None:
        """Call this before the base is used through transformers, which may set fields that the thread is reading."""
        wait(self._started.values())

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)


def count_tokens(
    base_encoder: BaseEncoder, new: Tokenizer, kinds: Mapping[int, str], protections: Protections | None = None
) -> TokenCounts:
    """`kinds` gives the kind of each new token, by id."""
    counts, base, tokenizers = TokenCounts(), base_encoder.base, [base_encoder.tokenizer, untruncated(new)]
    protected = {key.key: key.kind for key in (protections.keys if protections else ()) if key.has_boundaries}
    plain = _PlainEncoder(tokenizers[1], base.byte_level)
    for batch in in_batches(base_encoder.documents):
        texts = tuple(document.text for document in batch)
        if not protected and all(document.is_plain for document in batch):
            _count_plain(counts, base_encoder.encode(texts).result()[1], *plain.encode(texts), kinds)
            continue
        encoded = (map(spans_of, each.encode_batch(texts, add_special_tokens=False)) for each in tokenizers)
        for document, (_, old_spans), (ids, spans) in zip(batch, *encoded, strict=True):
            old_ends = [end for _, end in old_spans]
            ends = [end for _, end in spans]
            written = document.written()
            n_before, n_after = (sum(n_ending_in(each, *span) for span in written) for each in (old_ends, ends))
            counts.generated.append((n_before, n_after))
            for name, start, end in document.spans():
                counts.before[name] += n_ending_in(old_ends, start, end)
                counts.after[name] += n_ending_in(ends, start, end)
                for i in range(bisect_right(ends, start), bisect_right(ends, end)):
                    if ids[i] in kinds:
                        counts.saved[name, kinds[ids[i]]] += n_ending_in(old_ends, *spans[i]) - 1
            for start, _ in document.answers():
                counts.exceptions["crossed_boundaries"] += _crosses(spans, start) and not _crosses(old_spans, start)
            for value in protections.scanner.values(document) if protections and protected else ():
                if value.key in protected and value.text:
                    _check_value(counts, document.text, spans, value.start, value.end, protected[value.key])
    return counts


class _PlainEncoder:
    """Offsets take as long again as encoding. Text of one role needs only to line two encodings up, by bytes."""

    def __init__(self, tokenizer: Tokenizer, byte_level: bool) -> None:
        self._tokenizer, self._byte_level = tokenizer, byte_level
        self._widths = np.zeros(tokenizer.get_vocab_size(), np.int64)

    def encode(self, texts: Texts) -> tuple[Array, Array]:
        """All the texts' ids, and where each token ends. The texts lie far apart, so none can shift another."""
        examples = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        ids = np.fromiter(chain.from_iterable(examples), np.int64)
        self._widths = np.pad(self._widths, (0, max(ids.max(initial=0) + 1 - len(self._widths), 0)))
        for i in np.unique(ids[self._widths[ids] == 0]).tolist():
            token = self._tokenizer.id_to_token(i) or ""
            self._widths[i] = len(token) if self._byte_level else len(FALLBACK_BYTE.sub(".", token).encode())
        lengths = np.array(list(map(len, examples)))
        ends = np.concatenate(([0], np.cumsum(self._widths[ids])))
        shifts = (np.arange(len(examples)) << 32) - ends[np.cumsum(lengths) - lengths]
        return ids, ends[1:] + np.repeat(shifts, lengths)


def _count_plain(counts: TokenCounts, old_ends: Array, ids: Array, ends: Array, kinds: Mapping[int, str]) -> None:
    counts.before["text"] += len(old_ends)
    counts.after["text"] += len(ends)
    n_texts = int(old_ends.max(initial=0) >> 32) + 1
    n_before, n_after = (np.bincount(each >> 32, minlength=n_texts).tolist() for each in (old_ends, ends))
    counts.generated += zip(n_before, n_after, strict=False)
    saved = np.bincount(ids, np.diff(np.searchsorted(old_ends, ends, side="right"), prepend=0) - 1)
    for i in kinds.keys() & np.flatnonzero(saved).tolist():
        counts.saved["text", kinds[i]] += int(saved[i])


def saving_interval(generated: Sequence[tuple[int, int]]) -> list[float]:
    """A 95% interval for the share saved over all such examples, from a ratio's standard error. Empty below three.

    >>> saving_interval([(10, 4), (20, 8), (10, 6)] * 20)
    [0.529, 0.571]
    """
    n = len(generated)
    (before, after) = np.array(generated, float).reshape(-1, 2).T
    if n < 3 or not before.sum():
        return []
    ratio, student_t = after.sum() / before.sum(), 1.96 + 2.37 / (n - 1) + 4.6 / (n - 1) ** 2
    reach = student_t * (after - ratio * before).std(ddof=1) / before.mean() / n**0.5
    return [round(float(1 - ratio - reach), 3), round(float(min(1 - ratio + reach, 1)), 3)]


def in_batches(documents: DocumentStore, shown: bool = True) -> Iterator[list[Document]]:
    """`tokenizers` takes up to a kilobyte a token, so a huge example goes in parts. Each cut may add a token or two."""
    batches = documents.batches(_BATCH_BYTES)
    for batch in map(list, track(batches, "Measuring", len(batches)) if shown else batches):
        if whole := [document for document in batch if len(document.text) <= _BATCH_BYTES]:
            yield whole
        for document in (document for document in batch if len(document.text) > _BATCH_BYTES):
            for name, text in document.parts:
                for at in range(0, len(text), _BATCH_BYTES):
                    yield [Document(((name, text[at : at + _BATCH_BYTES]),))]


def n_ending_in(ends: list[int], start: int, end: int) -> int:
    return bisect_right(ends, end) - bisect_right(ends, start)


def _crosses(spans: list[Span], edge: int) -> bool:
    i = bisect_left(spans, (edge, edge))
    return i > 0 and spans[i - 1][1] > edge


def _check_value(counts: TokenCounts, text: str, spans: list[Span], start: int, end: int, kind: str) -> None:
    first = max(bisect_right(spans, (start, len(text))) - 1, 0)
    last = bisect_left(spans, (end, end)) - 1
    # The value's own leading space and quotes may share its token.
    if (text[spans[first][0] : start] + text[end : spans[last][1]]).strip(" \"'"):
        counts.exceptions["crossed_values"] += 1
    elif kind == "decision" and last > first:
        counts.exceptions["split_decisions"] += 1


def growth_by_script(base: Tokenizer, new: Tokenizer) -> dict[str, float]:
    """How much longer pruning has made other scripts: the new tokenizer's tokens over the base's, on a request."""
    base = untruncated(base)
    new = untruncated(new)
    growth = {}
    for script, text in _REQUESTS.items():
        n_before, n_after = (len(each.encode(text, add_special_tokens=False)) for each in (base, new))
        growth[script] = round(n_after / max(n_before, 1), 2)
    return growth
