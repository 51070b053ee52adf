"""The fork server under the module name by which agents of release 0.1.0 start it.

An agent outlives an upgrade, and starts its fork server again if that dies.
"""

from shoal.node.fork_server import main

if __name__ == "__main__":
    main()
