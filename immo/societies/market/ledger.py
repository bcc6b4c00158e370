from immo.societies.market.deals import ENVIRONMENT


class Ledger:
    """Whole coins, which only ever move. The environment alone may be overdrawn, so all accounts sum to 0."""

    def __init__(self) -> None:
        self.balances = {ENVIRONMENT: 0}

    def open(self, account: str) -> None:
        if account in self.balances:
            raise ValueError(f"the account {account} exists")
        self.balances[account] = 0

    def pay(self, payer: str, payee: str, amount: int) -> bool:
        """Pays as much of the amount as the payer has, and says whether that was all of it."""
        if not isinstance(amount, int) or amount < 0:
            raise ValueError(f"{amount!r} is not a number of coins")
        paid = amount if payer == ENVIRONMENT else min(amount, self.balances[payer])
        self.balances[payee] += paid
        self.balances[payer] -= paid
        return paid == amount
