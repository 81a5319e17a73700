from treadle.cli.sample import TextPrinter


def test_the_first_sample_is_printed_as_it_grows_and_the_rest_at_the_end(capsys):
    stream = TextPrinter(["One", "Two"])
    stream.on_text(1, " b")
    stream.on_text(0, " a\x1b")
    stream.on_progress(1, 2)
    assert capsys.readouterr().out == "One a\\x1b"
    stream.on_text(0, "!")
    stream.on_progress(2, 2)
    assert capsys.readouterr().out == "!\n---\nTwo b\n"
