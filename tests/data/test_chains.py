"""The chain of `data.source: markov`: its table, its identity, its draws and its words."""

import re

import numpy as np
import pytest

from langdit.config.corpus.chain import Chain, default_chain
from langdit.config.corpus.transitions_file import read_chain
from langdit.data.tokenizer import ChainTokenizer, restore_tokenizer
from langdit.errors import InputError
from langdit.sweep.planner import Overrides, plan_sweeps, scale_spec

STATES = ("a", "b", "c")
T = np.array([[0.5, 0.25, 0.25], [0.1, 0.7, 0.2], [0.3, 0.3, 0.4]])
CLEAN = "a,b,c\n2,1,1\n1,7,2\n3,3,4\n"


def table(folder, content, name="table.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def first_run(*assignments, scale="markov", remembered=None):
    (plan,) = plan_sweeps(["ladder"], Overrides(scale, "1", None, assignments), remembered or {})
    return plan.runs[0], plan


def test_counts_are_normalised_by_row(tmp_path):
    chain = read_chain(table(tmp_path, CLEAN))
    assert chain.states == STATES
    np.testing.assert_allclose(chain.transitions, T, rtol=1e-6)


@pytest.mark.parametrize(
    "content",
    [
        "a,b,c\n0.5,0.25,0.25\n.1,.7,.2\n3e-1,0.3,0.4",
        "a,b,c\n50%,25%,25%\n10%,70%,20%\n30%,30%,40%\n",
        "\ufeff,a,b,c\r\na,2,1,1\r\nb,1,7,2\r\nc,3,3,4\r\n,,,\r\n",
        "from,a,b,c\nc,3,3,4\na,2,1,1\nb,1,7,2\n",
        '"a","b","c"\n"b",1,7,2\n"a",2,1,1\n"c",3,3,4\n',
        ",a,b,c\n0,2,1,1\n1,1,7,2\n2,3,3,4\n",
        "sep=;\na;b;c\n0,5;0,25;0,25\n0,1;0,7;0,2\n0,3;0,3;0,4\n",
        "a;b;c\n2.000,0;1.000;1.000\n1;7;2\n3;3;4\n",
        'a,b,c\n"2,000,000","1,000,000","1,000,000"\n1,7,2\n3,3,4\n',
        "My chain,,,,\n,,,,\n,a,,b,c\n,2,,1,1\n,1,,7,2\n,3,,3,4\n",
        "a\tb\tc\n2\t1\t1\n1\t7\t2\n3\t3\t4\n".encode("utf-16"),
    ],
)
def test_a_table_is_the_same_chain_however_it_was_saved(tmp_path, content):
    assert read_chain(table(tmp_path, content)).digest == read_chain(table(tmp_path, CLEAN)).digest


@pytest.mark.parametrize(
    ("content", "states"),
    [
        ('1,NA,","\n2,1,1\n1,7,2\n3,3,4\n', ("1", "NA", ",")),
        (";1;NA;,\n,;3;3;4\n1;2;1;1\nNA;1;7;2\n", ("1", "NA", ",")),
        ("1,2,3\n2,1,1\n1,7,2\n3,3,4\n", ("1", "2", "3")),
        ("state,3,1,2\n1,1,7,2\n2,3,3,4\n3,2,1,1\n", ("3", "1", "2")),
    ],
)
def test_states_keep_their_names(tmp_path, content, states):
    chain = read_chain(table(tmp_path, content))
    assert chain.states == states
    np.testing.assert_allclose(chain.transitions, T, rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n2,1,1\n1,0,2\n3,3,4\n", ":3: the row of 'b' has '0' under 'b'"),
        ("a,b,c\n2,1,1\n1,7,2\n3,-3,4\n", ":4: the row of 'c' has '-3' under 'b'"),
        ("a,b,c\n2,,1\n1,7,2\n3,3,4\n", ":2: the row of 'a' has a blank under 'b'"),
        ("a,b,c\n2,1,1\n1,7,nan\n3,3,4\n", ":3: the row of 'b' has 'nan' under 'c'"),
        ("a,b,c\n2,1,1\n1,7\n3,3,4\n", ":3: the row of 'b' has 2 value(s), and there are 3 states"),
        ("a,b,c\n2,1,1\n1,7,2,5\n3,3,4\n", ":3: the row of 'b' has 4 value(s)"),
        ("a,b,c\n2,1,1\n1,7,1e-60\n3,3,4\n", ":3: the row of 'b' has a value under 1e-30"),
        ("a,b,c\n2,1,1\n1,7,2\n", ":1: the header names 3 states, and 2 row(s) follow"),
        ("2,1,1\n1,7,2\n3,3,4\n", "needs a header"),
        ("a,b,a\n2,1,1\n1,7,2\n3,3,4\n", ":1: the header has 'a' twice"),
        (",a,b\na,2,1\nx,1,7\n", ":3: the row 'x' is no state"),
        (",a,b\na,2,1\na,1,7\n", ":3: 'a' has a row already"),
        ("a;b\n1.200;3\n1;7\n", ":2: '1.200' could be 1.2 or 1200"),
        (",a,b,All\na,2,1,3\nb,1,7,8\nAll,3,8,11\n", "'All', are the others' totals"),
        ("a,b\n0.9,0.4\n0.1,0.6\n", "transpose"),
        ("", "no CSV table"),
    ],
)
def test_a_bad_table_is_refused_by_row(tmp_path, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_chain(table(tmp_path, content))


def test_a_run_is_identified_by_its_table_and_not_by_its_file(tmp_path):
    path = table(tmp_path, CLEAN)
    run, plan = first_run(f"data.transitions={path}")
    saved_otherwise = table(tmp_path, "a;b;c\r\n0,5;0,25;0,25\r\n1;7;2\r\n3;3;4\r\n", "other.csv")
    assert run.settings["model.vocab_rows"] == 3
    assert first_run(f"data.transitions={saved_otherwise}")[0].run_id == run.run_id
    path.unlink()
    assert first_run(f"data.transitions={path}", remembered=plan.file_hashes)[0].run_id == run.run_id
    table(tmp_path, CLEAN.replace("7", "8"))
    edited, _ = first_run(f"data.transitions={path}", remembered=plan.file_hashes)
    assert edited.run_id != run.run_id
    assert edited.data_keys != run.data_keys


@pytest.mark.parametrize("scale", ["smoke", "laptop", "gpu", "paper"])
def test_a_chain_takes_the_place_of_any_scales_text(scale):
    spec = scale_spec(scale, ["data.source=Markov"])
    assert spec.model.vocab_rows == 64
    assert not spec.data.framing
    assert spec.data.length == scale_spec(scale).data.length


@pytest.mark.parametrize(
    ("scale", "assignment", "message"),
    [
        ("markov", "data.tokenizer=gpt2", "data.tokenizer does not apply"),
        ("markov", "data.framing=true", "data.framing does not apply"),
        ("markov", "data.max_documents=5", "data.max_documents does not apply"),
        ("markov", "model.vocab_rows=100", "the chain has 64 states"),
        ("markov", "data.source=sotu", "other corpora have none"),
        ("markov", "data.transitions=missing.csv", "missing.csv: No such file"),
        ("laptop", "eval.scorer=truth", "other corpora have none"),
        ("laptop", "data.transitions=table.csv", "Set data.source to markov"),
        ("laptop", "report.metric=transition_kl", "needs data.source: markov"),
        ("laptop", "eval.metrics=[excess_nelbo]", "needs data.source: markov"),
    ],
)
def test_a_setting_that_does_not_fit_the_source_is_refused(scale, assignment, message):
    with pytest.raises(InputError, match=f"^--set: .*{message}"):
        scale_spec(scale, [assignment])


def test_a_draw_follows_the_chain():
    chain = Chain.of(STATES, T)
    ids = chain.draw(200_000, np.random.default_rng(0))
    counts = np.bincount(3 * ids[:-1] + ids[1:]).reshape(3, 3)
    np.testing.assert_allclose(chain.stationary, np.linalg.matrix_power(T, 100)[0], rtol=1e-6)
    np.testing.assert_allclose(counts / counts.sum(1, keepdims=True), T, atol=0.01)
    assert chain.transition_nll(ids[None])[0] / len(ids) == pytest.approx(chain.entropy_rate, abs=0.005)


def test_the_default_chain_is_of_the_commonest_words():
    chain = default_chain()
    assert len(chain.states) == scale_spec("markov").model.vocab_rows
    assert {"the", "of", ".", ","} < set(chain.states)
    assert chain.states[chain.transitions[chain.states.index("united")].argmax()] == "states"
    assert chain.transitions.min() == pytest.approx(0.001 / 64)


def test_words_become_ids_and_back():
    chain = Chain.of(["a", "an", ",", "New York"], np.ones((4, 4)))
    tokenizer = restore_tokenizer(ChainTokenizer(chain).files())
    assert tokenizer.chain.digest == chain.digest
    assert tokenizer.encode([" an a, New York"])[0].tolist() == [1, 0, 2, 3]
    assert tokenizer.decode([1, 0, 2, 3], keep_special=False) == "an a , New York"
    with pytest.raises(InputError, match="'and' is no state"):
        tokenizer.encode(["a and"])
