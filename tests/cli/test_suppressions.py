"""The scope options of `suppress` and `unsuppress`."""


def test_unsuppress_lists_remaining_suppressions_with_option_that_lifts_each(run_cli):
    run_cli("suppress ann@example.test --tenant acme --channel orders")
    assert "orders" in run_cli("suppressions").out
    stdout = run_cli("unsuppress ann@example.test").out
    assert "Nothing was changed" in stdout and "manual: tenant acme, every category, on channel orders" in stdout
    result = run_cli("unsuppress ann@example.test --tenant acme --source complaint --json").json
    [remaining] = result["remaining"]
    assert (result["result"], f"--cursor {remaining['cursor']}" in stdout) == ("not-suppressed", True)
    assert run_cli(f"unsuppress ann@example.test --cursor {remaining['cursor']} --json").json == {"result": "lifted"}


def test_suppress_covers_all_tenants_unless_no_tenant_is_given(run_cli):
    for name, option, expected in (("a", "", True), ("b", "--all-tenants", True), ("c", "--no-tenant", False)):
        run_cli(f"suppress {name}@example.test {option}")
        assert run_cli(f"suppressions --to {name}@example.test --json").json["all_tenants"] is expected


def test_suppress_rejects_medium_that_no_channel_has(run_cli):
    assert 'the medium "email"' in run_cli("suppress ann@example.test --medium email").get_error_line()


def test_empty_listing_for_tenant_does_not_deny_suppression_for_all_tenants(run_cli):
    run_cli("suppress ann@example.test")
    result = run_cli("suppressions --to ann@example.test --tenant acme")
    assert "Omit --tenant to include those that cover every tenant" in result.out + result.err


def test_listing_marks_suppression_of_messages_with_no_tenant(run_cli):
    run_cli("suppress ann@example.test --no-tenant")
    assert "(none)" in run_cli("suppressions").out


def test_receipts_listing_shows_that_unmatched_opt_out_was_applied(run_cli):
    run_cli("send --key k --channel orders --body b")
    run_cli("receipt --kind opted-out --provider-id p-1")
    run_cli("receipt --kind bounced --to ann@example.test")
    assert "applied" not in run_cli("receipts").out
    for kind in ("opted-out", "opted-in"):
        run_cli(f"receipt --kind {kind} --to ann@example.test")
    assert [receipt["applied"] for receipt in run_cli("receipts --json").lines] == [False, False, True, True]
    assert run_cli("receipts").out.count("applied") == 2
