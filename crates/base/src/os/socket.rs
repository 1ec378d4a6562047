//! Local sockets that carry whole messages, with descriptors attached. No call here blocks.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, ReturnFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::Result;
use crate::error::Doing;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The longest message.
pub const MOST_BYTES: usize = 4096;
const DESCRIPTOR_ROOM: usize = rustix::cmsg_space!(ScmRights(4));

pub struct Socket(OwnedFd);

pub enum Received {
    Message(Vec<u8>, Vec<OwnedFd>),
    Nothing,
    /// The other end has gone, or sent more than a message may hold.
    Closed,
}

impl Socket {
    fn new(name: &str) -> Result<(Self, SocketAddrUnix)> {
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes());
        Ok((Self(socket.doing("make a socket")?), address.doing("name a socket")?))
    }

    /// Listens at an abstract name, unless someone else has it.
    pub fn listen(name: &str) -> Result<Option<Self>> {
        let (socket, address) = Self::new(name)?;
        match net::bind(&socket, &address).and_then(|()| net::listen(&socket, 512)) {
            Err(Errno::ADDRINUSE) => Ok(None),
            listening => listening.map(|()| Some(socket)).doing("listen for the other ranks"),
        }
    }

    /// Connects to an abstract name, if someone listens there now.
    pub fn connect(name: &str) -> Result<Option<Self>> {
        let (socket, address) = Self::new(name)?;
        match net::connect(&socket, &address) {
            Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => Ok(None),
            connected => connected.map(|()| Some(socket)).doing("connect to the other ranks"),
        }
    }

    pub fn pair() -> Result<(Self, Self)> {
        let pair = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
        pair.map(|(one, other)| (Self(one), Self(other))).doing("make a pair of sockets")
    }

    pub fn accept(&self) -> Result<Option<Self>> {
        match net::accept_with(self, FLAGS) {
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
            accepted => accepted.map(|socket| Some(Self(socket))).doing("accept another rank"),
        }
    }

    pub fn peer(&self) -> Option<libc::ucred> {
        peer_of(self.as_fd().as_raw_fd())
    }

    pub fn peer_is_this_user(&self) -> bool {
        self.peer().is_some_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
    }

    /// Sends a message that is not empty. That the other end has gone is left for the next receive to tell.
    pub fn send(&self, message: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        let mut room = [MaybeUninit::uninit(); DESCRIPTOR_ROOM];
        let mut attached = net::SendAncillaryBuffer::new(&mut room);
        if !descriptors.is_empty() {
            attached.push(net::SendAncillaryMessage::ScmRights(descriptors));
        }
        let sent = net::sendmsg(self, &[IoSlice::new(message)], &mut attached, SendFlags::NOSIGNAL);
        match sent {
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(why) => Err(why).doing("send to another rank"),
        }
    }

    pub fn receive(&self) -> Result<Received> {
        match self.receive_once()? {
            None => {}
            // A forked child would keep the socket open.
            Some(Received::Nothing) if self.peer_has_ended() => {}
            Some(received) => return Ok(received),
        }
        // The peer's last message may have come between the look at the queue and that for its end, in Linux as here.
        Ok(self.receive_once()?.filter(|last| !matches!(last, Received::Nothing)).unwrap_or(Received::Closed))
    }

    /// Whether the process at the other end is known to have ended, which it is not across PID namespaces.
    fn peer_has_ended(&self) -> bool {
        let Some(pid) = self.peer().and_then(|peer| Pid::from_raw(peer.pid)) else { return false };
        let has_ended =
            |process| poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Default::default())) == Ok(1);
        pidfd_open(pid, PidfdFlags::empty()).map_or_else(|why| why == Errno::SRCH, has_ended)
    }

    /// None if the other end has closed its socket.
    fn receive_once(&self) -> Result<Option<Received>> {
        let mut message = vec![0; MOST_BYTES];
        let mut room = [MaybeUninit::uninit(); DESCRIPTOR_ROOM];
        let mut attached = net::RecvAncillaryBuffer::new(&mut room);
        let received =
            net::recvmsg(self, &mut [IoSliceMut::new(&mut message)], &mut attached, RecvFlags::CMSG_CLOEXEC);
        let received = match received {
            // A reset is reported once, ahead of any last message.
            Err(Errno::CONNRESET) => return self.receive_once(),
            Err(Errno::AGAIN | Errno::INTR) => return Ok(Some(Received::Nothing)),
            received => received.doing("receive from another rank")?,
        };
        if received.bytes == 0 {
            return Ok(None);
        }
        if received.flags.contains(ReturnFlags::TRUNC) {
            return Ok(Some(Received::Closed));
        }
        message.truncate(received.bytes);
        let descriptors = attached.drain().flat_map(|part| match part {
            net::RecvAncillaryMessage::ScmRights(descriptors) => descriptors.collect(),
            _ => Vec::new(),
        });
        Ok(Some(Received::Message(message, descriptors.collect())))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Socket {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }
}

/// Who is at the other end of a socket. The process id is 0 across PID namespaces, which rustix cannot represent.
pub fn peer_of(socket: RawFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as u32;
    // SAFETY: it writes at most `len` bytes, and only fails on a descriptor that is no socket.
    let code = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &raw mut len)
    };
    (code == 0).then_some(peer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_is_too_long_is_not_skipped() {
        let (sender, receiver) = Socket::pair().unwrap();
        for bytes in [MOST_BYTES, MOST_BYTES + 1, 1] {
            sender.send(&vec![7; bytes], &[]).unwrap();
        }
        assert!(matches!(receiver.receive(), Ok(Received::Message(first, _)) if first == [7; MOST_BYTES]));
        assert!(matches!(receiver.receive(), Ok(Received::Closed)));
    }
}
