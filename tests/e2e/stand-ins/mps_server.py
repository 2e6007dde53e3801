"""Stands in for nvidia-cuda-mps-server, which cannot start without a GPU.

It says enough for NVIDIA's control daemon to list it as active and to hand it clients. It notes each
client in the log directory and hangs up on it, which NVIDIA's libcuda reports as error 805.

The daemon starts its server as a user who may not be able to run Python. So root runs this, and
speaks for the idle process whose PID is the argument.
"""

import os
import socket
import struct
import sys

NOBODY = 65534
SERVER = 1
GET_STATUS = 0x11


def number(value):
    return struct.pack("i", value)


daemon = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
daemon.connect(os.environ["CUDA_MPS_PIPE_DIRECTORY"] + "/control")
daemon.recv(99)
credentials = struct.pack("iII", int(sys.argv[1]), NOBODY, NOBODY)
daemon.sendmsg([b"OUTBCRED\0"], [(socket.SOL_SOCKET, socket.SCM_CREDENTIALS, credentials)])
daemon.send(number(SERVER))
daemon.send(number(0))
# The daemon sends its default limits.
while len(daemon.recv(99)) == 8:
    pass
while True:
    packet, clients, _, _ = socket.recv_fds(daemon, 4096, 4)
    if not packet:
        break
    for client in clients:
        with open(os.environ["CUDA_MPS_LOG_DIRECTORY"] + "/clients", "a") as log:
            log.write("client\n")
        os.close(client)
    if packet == number(GET_STATUS):
        daemon.send(number(0))
