"""Polls the BMC in the background and keeps the latest result, so that readers never wait for the BMC."""

import logging

from pool.config.schema import BmcTable
from pool.domain.machine import Machine
from pool.node.hardware.redfish.client import BmcError, LoginError, connect
from pool.node.hardware.redfish.inventory import Inventory, take_inventory
from pool.node.hardware.redfish.readings import take_readings

POLL_S = 30
POLLS_PER_INVENTORY = 120
POLLS_PER_INCOMPLETE_INVENTORY = 10
LOGIN_RETRY_S = 30 * 60  # BMCs lock an account after a few failed logins

log = logging.getLogger(__name__)


class Bmc:
    def __init__(self, settings: BmcTable) -> None:
        self.machine: Machine | None = None
        self.problem = ""  # the cause and the fix; empty if the last poll succeeded
        self._settings = settings
        self._inventory: Inventory | None = None
        self._polls_to_inventory = 0

    async def poll(self) -> float:
        """Reads the BMC once, and returns the seconds to wait before the next poll."""
        try:
            await self._read()
        except LoginError as error:
            self._fail(f"{error} It is tried every {LOGIN_RETRY_S // 60} minutes.")
            return LOGIN_RETRY_S
        except BmcError as error:
            self._fail(str(error))
        except Exception as error:  # nothing that a BMC sends may stop the pool
            log.exception("Reading the BMC failed")
            self._fail(f"Reading the BMC failed with {type(error).__name__}. Report it, with the pool's log.")
        return POLL_S

    async def _read(self) -> None:
        async with connect(self._settings) as client:
            if not self._inventory or self._polls_to_inventory <= 0:
                self._inventory = await take_inventory(client)
                self._polls_to_inventory = POLLS_PER_INCOMPLETE_INVENTORY if client.problem else POLLS_PER_INVENTORY
                self.machine = self.machine or self._inventory.machine
            self._polls_to_inventory -= 1
            self.machine = await take_readings(client, self._inventory)
            self.problem = client.problem or self._inventory.problem

    def _fail(self, problem: str) -> None:
        self.machine, self.problem = self.machine and self.machine.without_readings(), problem
        self._inventory = None  # the BMC may come back with new firmware and different links
