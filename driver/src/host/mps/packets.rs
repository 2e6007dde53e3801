//! The kind of Unix socket that MPS uses. It keeps the borders between packets, and a packet can
//! carry credentials or a file descriptor.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    time::Duration,
};

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType, UCred,
    sockopt::{self, Timeout},
};

/// The longest packet of a handshake has 9 bytes.
const MAX_PACKET_BYTES: usize = 64;
const BACKLOG: i32 = 128;

pub struct Socket(OwnedFd);

pub struct Packet {
    pub bytes: Vec<u8>,
    pub socket: Option<Socket>,
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Socket {
    fn new() -> io::Result<Self> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        Ok(Self(net::socket_with(
            family,
            kind,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    pub fn listen(path: &Path) -> io::Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket.0, &SocketAddrUnix::new(path)?)?;
        net::listen(&socket.0, BACKLOG)?;
        Ok(socket)
    }

    pub fn connect(path: &Path, timeout: Duration) -> io::Result<Self> {
        let socket = Self::new()?;
        sockopt::set_socket_timeout(&socket.0, Timeout::Send, Some(timeout))?;
        net::connect(&socket.0, &SocketAddrUnix::new(path)?)?;
        Ok(socket)
    }

    /// Fails with `InvalidInput` once the socket has been shut down.
    pub fn accept(&self) -> io::Result<Self> {
        Ok(Self(net::accept_with(&self.0, SocketFlags::CLOEXEC)?))
    }

    /// Ends the connection for every process that has a copy of this socket.
    pub fn shut_down(&self) -> io::Result<()> {
        Ok(net::shutdown(&self.0, Shutdown::Both)?)
    }

    /// The process that has connected, by its PID in our own namespace.
    pub fn peer(&self) -> io::Result<UCred> {
        Ok(sockopt::socket_peercred(&self.0)?)
    }

    pub fn send(&self, bytes: &[u8]) -> io::Result<()> {
        self.send_with(bytes, None)
    }

    /// Only root may give other credentials than its own.
    pub fn send_as(&self, bytes: &[u8], sender: UCred) -> io::Result<()> {
        self.send_with(bytes, Some(SendAncillaryMessage::ScmCredentials(sender)))
    }

    pub fn send_socket(&self, bytes: &[u8], socket: &Self) -> io::Result<()> {
        let descriptors = [socket.0.as_fd()];
        self.send_with(bytes, Some(SendAncillaryMessage::ScmRights(&descriptors)))
    }

    fn send_with(&self, bytes: &[u8], attached: Option<SendAncillaryMessage>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if attached.is_some_and(|message| !ancillary.push(message)) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut ancillary, flags)?;
        Ok(())
    }

    /// Fails with `WouldBlock` after `timeout`, and with `UnexpectedEof` if the other side has gone.
    /// Every descriptor but the first is closed.
    pub fn receive(&self, timeout: Duration) -> io::Result<Packet> {
        sockopt::set_socket_timeout(&self.0, Timeout::Recv, Some(timeout))?;
        let mut buffer = [0; MAX_PACKET_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::io::retry_on_intr(|| {
            let parts = &mut [IoSliceMut::new(&mut buffer)];
            net::recvmsg(&self.0, parts, &mut ancillary, RecvFlags::CMSG_CLOEXEC)
        })?;
        let socket = ancillary.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next().map(Self),
            _ => None,
        });
        match received.bytes {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            size => Ok(Packet {
                bytes: buffer[..size].into(),
                socket,
            }),
        }
    }
}
