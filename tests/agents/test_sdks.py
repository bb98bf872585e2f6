def test_the_documented_examples_run(documented, backend, capsys):
    for example in documented("python"):
        exec(example, {})
    assert capsys.readouterr().out == "Hm.\nHello.\n" * 2
