"""A file as a bank saves it gives the same payments as a clean one, or a message."""

from contextlib import suppress
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langgraph_evidence import EvidenceError
from langgraph_evidence.history import amounts, payment_file

CLEAN = "order,amount,payee\nA-1,40.00,Zoë\n007,1234.50,Acme\n"
PAID = [("a-1", Decimal(40)), ("007", Decimal("1234.5"))]


@pytest.fixture
def read(tmp_path):
    def payments(text, columns=("order", "amount"), decimal=None, encoding="utf-8"):
        path = tmp_path / "bank.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return payment_file.payments(payment_file.read(path, columns, encoding), [1], decimal)

    return payments


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.upper(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("Zoë", "Zoë,").replace("Acme", "Acme,"),
        CLEAN.replace("\n", "\n\n,,\n  \n"),
        "Order;Amount;Payee, or their bank\nA-1;40,00;Zoë, Inc., Ltd.\n007;1.234,50;Acme\n",
        '"Payee\nname", "Amount", "Order"\nZoë, "€40", "A-1"\nAcme, "1,234.50 EUR", "007"\n',
        "order,amount,payee\nA-1,40\n007,1234.5\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_payments(read, text):
    found = read(text)
    assert (list(found.values.values()), found.skipped) == (PAID, [])


def test_every_line_that_is_no_payment_is_listed_with_its_number(read):
    found = read(
        'sep=;\n"Q1" statement\nAccount;12345\n\nOrder;Amount;Payee\n;EUR;\nA-1;40,00;Zoë\n'
        "Subtotal;40,00;\nOrder;Amount;Payee\n007;1.234,50;Acme\nSubtotal;1.234,50;\n"
        "Total:;1.274,50;\nEnd of statement\n"
    )
    assert found.values == dict(zip((7, 10), PAID, strict=True))
    assert [(one.line, one.why) for one in found.skipped] == [
        *((line, "title") for line in (1, 2, 3)),
        *((6, "note"), (8, "total"), (9, "header"), (11, "total"), (12, "total"), (13, "note")),
    ]


@pytest.mark.parametrize("last", [",,1274.50", "Razem,,1274.50", "Total,2 payments,-1274.50"])
def test_a_last_line_that_adds_up_is_a_total(read, last):
    found = read("date,order,amount\n1 May,A-1,40\n2 May,007,1234.50\n" + last)
    assert (list(found.values.values()), [one.why for one in found.skipped]) == (PAID, ["total"])


@pytest.mark.parametrize(
    "text",
    [
        "order,amount\nA-1,40\n,40",
        "order,amount\nA-1,40\nTOTAL-1,40",
        "order,amount\nA-1,40\nA-2,40\nA-3,80",
        "order,amount\nA-1,40\nA-2,40\n,81",
        "payee,order,amount\nTotal,A-1,40\nTotal,A-1,40",
        "date,order,amount\n1 May,A-1,40\n1 May,A-2,40\n2 May,,80",
    ],
)
def test_a_payment_that_is_a_little_like_a_total_stays_a_payment(read, text):
    assert len(read(text).values) == text.count("\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("Statement\nReference;Amount\n", r"no column 'order'.*line 2.*'Reference, Amount'.*--on"),
        ("order,amount,Amount\n", "more than one column 'amount'"),
        ('order,amount\nA-1,"1,234"\n', "line 2.*ambiguous.*--decimal '.'.* 1234, .* 1.234"),
        ("order;amount\nA-1;1.234\nA-2;40\n", "line 2 has '1.234'.*ambiguous"),
        ("order;amount\nA-1;1.50\nA-2;1,50\n", "line 2.*decimal point.*line 3.*decimal comma"),
        ("order,amount\nA-1,40,50\n", "line 2 has 3 cells"),
        ("order,amount,note\nA-1,40,50,\n", "line 2 has 4 cells"),
        ("order,amount,note\nA-1,1,234.50,\nA-2,40,\n", "line 2 has 4 cells"),
        ("order,amount\nA-1,\n", "line 2 has '' under 'amount', which is no amount"),
        ("order,amount\nA-1,n/a\n", "line 2 has 'n/a'"),
        ("date,order,amount\n1 May,,#REF!\n", "line 2 has '#REF!'"),
        (CLEAN.replace("Zoë", '"Zoë'), "line 2 is not valid CSV"),
        (CLEAN + "Total,1300,\n", "line 4 gives a total of 1300.*add up to 1274.50"),
        ("A-0,9,Eve\n" + CLEAN, "line 1 looks like a payment"),
        (CLEAN.encode("cp1252"), "not utf-8 text.*--encoding cp1252"),
    ],
)
def test_a_file_that_cannot_be_read_in_one_way_gets_a_message(read, text, message):
    with pytest.raises(EvidenceError, match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_can_be_named(read, encoding):
    found = read(CLEAN.encode(encoding), ("payee", "amount"), encoding=encoding)
    assert found.values[2] == ("zoë", 40)


def test_another_line_or_the_option_settles_the_decimal_mark(read):
    unclear = "order;amount\nA-1;1,234\n"
    assert read(unclear + "A-2;0,5").values[2][1] == Decimal("1.234")
    assert read(unclear + "A-2;0.5").values[2][1] == 1234
    assert read(unclear, decimal=",").values[2][1] == Decimal("1.234")
    assert read(unclear, decimal=".").values[2][1] == 1234
    with pytest.raises(EvidenceError, match=r"line 3 has '0,5'.*does not fit --decimal"):
        read(unclear + "A-2;0,5", decimal=".")


def test_a_heading_with_a_comma_is_named_without_it(read):
    assert read('order;"Amount, EUR"\nA-1;40', ("order", "amount eur")).values == {2: PAID[0]}


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(payment_file, "MAX_BYTES", 20)
    with pytest.raises(EvidenceError, match="over 20 bytes"):
        read(CLEAN)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, "-40") for text in ("40-", "(40.00)", "\u221240", "-$40", "EUR -40", "40 DR")),
        *((text, "40") for text in ("+40", "40 CR", "US$ 40", "Fr. 40.-", "40,- €", "4.0e+01")),
        *((text, "1234567") for text in ("12,34,567", "1'234'567", "1.234.567", "1 234 567 kr")),
        *((text, "0.125") for text in ("0,125", ".125", "$.125")),
    ],
)
def test_signs_currency_marks_and_thousands_are_read(text, value):
    assert amounts.column("amount", {2: text}, None).values == {2: Decimal(value)}


@pytest.mark.parametrize(
    "text",
    ["40k", "ca. 40", "NaN", "1,23,4", "1.234,567.8", "40 50", "--40", "(40", "40%", "2026-03-01"],
)
def test_what_only_resembles_an_amount_is_none(text):
    assert amounts.written(text) is None


@given(
    st.decimals(-(10**30), 10**30, places=2),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(["{}", "{} €", "CHF {}"]),
)
def test_an_amount_with_cents_is_read_back_exactly(value, marks, form):
    text = form.format(f"{value:,f}".translate(str.maketrans(",.", marks)))
    assert amounts.column("amount", {2: text}, None).values == {2: value}


@given(st.lists(st.tuples(*map(st.sampled_from, (["", "A-1", "Total", "a b"], ["", "40", "80"])))))
def test_no_line_is_dropped_in_silence(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "lines.csv"
    path.write_text("\n".join(["order,amount", *map(",".join, rows)]))
    sheet = payment_file.read(path, ["order", "amount"], "ascii")
    with suppress(EvidenceError):
        found = payment_file.payments(sheet, [1], None)
        listed = sorted([*found.values, *(one.line for one in found.skipped)])
        assert listed == [number for number, row in enumerate(rows, 2) if any(row)]
