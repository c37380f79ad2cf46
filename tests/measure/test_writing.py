import pytest

from vocabx_hf.measure.writing import invented_values, repeats_a_phrase


@pytest.mark.parametrize(
    ("sound", "said_again"),
    [
        ("The Vaults is a pub that serves food. It is a café too.", " A PUB that, serves ale."),
        ("Ваш заказ уже в пути и придёт завтра.", " Ваш заказ уже в городе."),
        ("您的订单已经发货，预计明天送达。您的订单号在邮件里。", "您的订单已经发货。"),
        ("ご注文を確認することができます。返品することができます。", "ご注文を確認することができます。"),
        ("คำสั่งซื้อของคุณถูกจัดส่งแล้ว ขอบคุณสำหรับคำสั่งซื้อ", " คำสั่งซื้อของคุณถูกจัดส่งแล้ว"),
    ],
)
def test_a_phrase_said_twice_is_found_in_any_script_and_a_word_or_two_is_not(sound, said_again):
    assert not repeats_a_phrase(sound)
    assert repeats_a_phrase(sound + said_again)


@pytest.mark.parametrize(
    ("text", "known", "invented"),
    [
        ("", "", set()),
        ("Sure. I'm told it serves Thai food in Oslo.", "area: OSLO", {"Thai"}),
        ('{"reply": "Done.\\nThanks, Maria"}', "", {"Maria"}),
        ("Steps:\n- Open it\n2. Call IKEA", "2", {"IKEA"}),
        ("That is $1,200.00 at 6pm, for 12.", "1200 at 06 pm, for 120", {"12"}),
        ("Write to ana@x.org or bo@x.org, or see https://x.org/help.", "Ana@x.org", {"bo@x.org", "https://x.org/help"}),
        ("Rooms 101 and 102", "[101,102]", set()),
        ("退款300元，订单٤٢", "42", {"300"}),
    ],
)
def test_names_and_numbers_are_invented_only_if_no_notation_of_them_is_known(text, known, invented):
    assert invented_values(text, known) == invented
