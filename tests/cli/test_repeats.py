def test_a_repeated_option_is_not_dropped_in_silence(cli):
    twice = cli("inspect", "--task", "scienceqa", "--task=shapes", "--split", "val", "--json", "--json")
    assert twice.json and twice.err.count("Warning") == 1
    assert "--task is given 2 times, and takes one value. Only the last is used: shapes" in twice.err


def test_subcommands_warn_too_and_options_that_add_up_do_not(cli):
    said = cli("society", "run", "none", "x", *2 * ["--config", "tiny", "--set", "seed=1"]).err
    assert "--config is given 2 times" in said and "--set is given" not in said
