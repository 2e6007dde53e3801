//! A Unix socket that keeps the borders between messages, as those of MPS do. A packet can carry
//! its sender's credentials and one file descriptor.
#![allow(unsafe_code)]

use std::{
    io::{self, IoSlice, IoSliceMut},
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
    path::Path,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{
        self, AddressFamily, Backlog, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag,
        SockType, UnixAddr, UnixCredentials, sockopt::PassCred,
    },
};
use serde::{Serialize, de::DeserializeOwned};

const MAX_PACKET_BYTES: usize = 1 << 17;

pub struct Socket(pub OwnedFd);

#[derive(Default)]
pub struct Packet {
    pub bytes: Vec<u8>,
    /// Only a socket that was accepted gets this.
    pub sender_uid: Option<u32>,
    pub socket: Option<Socket>,
}

impl Socket {
    fn new() -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC;
        let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
        Ok(Self(socket))
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        let flags = SockFlag::SOCK_CLOEXEC;
        let ends = socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        Ok((Self(ends.0), Self(ends.1)))
    }

    pub fn connect(path: &Path) -> io::Result<Self> {
        let new = Self::new()?;
        socket::connect(new.0.as_raw_fd(), &UnixAddr::new(path)?)?;
        Ok(new)
    }

    pub fn listen(path: &Path) -> io::Result<Self> {
        let new = Self::new()?;
        socket::setsockopt(&new.0, PassCred, &true)?;
        socket::bind(new.0.as_raw_fd(), &UnixAddr::new(path)?)?;
        socket::listen(&new.0, Backlog::MAXCONN)?;
        Ok(new)
    }

    pub fn accept(&self) -> io::Result<Self> {
        Ok(Self(socket::accept4(&self.0, SockFlag::SOCK_CLOEXEC)?))
    }

    pub fn has_hung_up(&self) -> bool {
        let mut watched = [PollFd::new(self.0.as_fd(), PollFlags::empty())];
        poll(&mut watched, PollTimeout::ZERO) != Ok(0)
    }

    pub fn send(&self, bytes: &[u8], attached: &[ControlMessage]) -> io::Result<()> {
        let (parts, flags) = ([IoSlice::new(bytes)], MsgFlags::MSG_NOSIGNAL);
        socket::sendmsg::<()>(self.0.as_raw_fd(), &parts, attached, flags, None)?;
        Ok(())
    }

    /// Fails once the other side has closed its end.
    pub fn receive(&self) -> io::Result<Packet> {
        let mut buffer = vec![0; MAX_PACKET_BYTES];
        let mut parts = [IoSliceMut::new(&mut buffer)];
        let mut space = nix::cmsg_space!(UnixCredentials, RawFd);
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let received =
            socket::recvmsg::<()>(self.0.as_raw_fd(), &mut parts, Some(&mut space), flags)?;
        let mut packet = Packet::default();
        for attached in received.cmsgs()? {
            match attached {
                ControlMessageOwned::ScmCredentials(sender) => {
                    packet.sender_uid = Some(sender.uid())
                }
                ControlMessageOwned::ScmRights(descriptors) => {
                    for descriptor in descriptors {
                        // SAFETY: the descriptor is new, so nothing else owns it.
                        packet.socket = Some(Self(unsafe { OwnedFd::from_raw_fd(descriptor) }));
                    }
                }
                _ => {}
            }
        }
        match received.bytes {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            size => Ok(Packet {
                bytes: buffer[..size].into(),
                ..packet
            }),
        }
    }

    pub fn send_json(&self, message: &impl Serialize) -> io::Result<()> {
        self.send(&serde_json::to_vec(message)?, &[])
    }

    pub fn receive_json<T: DeserializeOwned>(&self) -> io::Result<T> {
        Ok(serde_json::from_slice(&self.receive()?.bytes)?)
    }
}
