//! TCP connections that carry whole messages. No call here blocks, except [`Wire::flush_within`].

use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};

use crate::os::poll::Nap;
use crate::os::private::Private;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The most that a message may hold until its sender has shown the job's secret.
const STRANGERS_ROOM: usize = 8192;

fn socket(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(net::socket_with(family, SocketType::STREAM, FLAGS, None)?)
}

/// A socket that holds a port, which others may bind too until one of them listens.
pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket(address)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    Ok(socket.into())
}

pub(crate) struct Listener(Private<TcpListener>);

impl Listener {
    pub(crate) fn new(address: SocketAddr) -> io::Result<Self> {
        let socket = Private::new(bind(address)?);
        net::listen(&*socket, 4096)?;
        Ok(Self(socket))
    }

    pub(crate) fn port(&self) -> io::Result<u16> {
        Ok(self.0.local_addr()?.port())
    }

    pub(crate) fn accept(&self) -> io::Result<Option<Wire>> {
        match net::accept_with(self, FLAGS) {
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
            accepted => Wire::new(accepted?).map(Some),
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A message is its length in four bytes, and then its body. Nothing beyond a message is read, so the connection can
/// go on as a stream of bytes.
pub(crate) struct Wire {
    stream: Private<TcpStream>,
    unsent: Vec<u8>,
    partial: Vec<u8>,
    room: usize,
    /// Why it could not be written. Reading, which would only find it ended, tells this once all that came is read.
    trouble: Option<io::Error>,
}

/// Counts an operation that would block as one that moved no bytes.
pub(super) fn or_nothing(moved: io::Result<usize>) -> io::Result<usize> {
    match moved {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(why) if matches!(why.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        moved => moved,
    }
}

impl Wire {
    fn new(socket: OwnedFd) -> io::Result<Self> {
        sockopt::set_tcp_nodelay(&socket, true)?;
        // BBR paces to the rate that it has seen, which for bursts with pauses is far below the link's.
        if sockopt::tcp_congestion(&socket).is_ok_and(|name| name.starts_with("bbr")) {
            let _ = sockopt::set_tcp_congestion(&socket, "cubic")
                .or_else(|_| sockopt::set_tcp_congestion(&socket, "reno"));
        }
        let (stream, (unsent, partial, trouble)) = (Private::new(socket.into()), Default::default());
        Ok(Self { stream, unsent, partial, room: STRANGERS_ROOM, trouble })
    }

    /// Begins to connect. Only this host's own trouble is an error here; receiving tells the rest.
    pub(crate) fn connect(address: SocketAddr) -> io::Result<Self> {
        let mut wire = Self::new(socket(address)?)?;
        wire.trouble =
            net::connect(&wire, &address).err().filter(|why| *why != Errno::INPROGRESS).map(Into::into);
        Ok(wire)
    }

    /// Takes messages of any size that a job could need.
    pub(crate) fn trust(&mut self) {
        self.room = 64 << 20;
    }

    /// Has the kernel probe the other host every second, and end the connection once that has been silent for `time`.
    pub(super) fn give_up_after(&self, time: Duration) -> io::Result<()> {
        sockopt::set_socket_keepalive(self, true)?;
        sockopt::set_tcp_keepidle(self, Duration::from_secs(1))?;
        sockopt::set_tcp_keepintvl(self, Duration::from_secs(1))?;
        Ok(sockopt::set_tcp_user_timeout(self, time.as_millis().min(i32::MAX as u128) as u32)?)
    }

    pub(crate) fn own_address(&self) -> Option<SocketAddr> {
        self.stream.local_addr().ok()
    }

    pub(crate) fn send(&mut self, message: &[u8]) {
        self.unsent.extend((message.len() as u32).to_le_bytes().iter().chain(message));
        self.flush();
    }

    /// Goes on sending, and returns whether nothing is left that can be sent.
    pub(super) fn flush(&mut self) -> bool {
        if !self.is_flushed() {
            match or_nothing(net::send(&*self, &self.unsent, SendFlags::NOSIGNAL).map_err(Into::into)) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(why) => self.trouble = Some(why),
            }
        }
        self.is_flushed()
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.unsent.is_empty() || self.trouble.is_some()
    }

    pub(crate) fn flush_within(&mut self, time: Duration) {
        let start = Instant::now();
        while !self.flush() && start.elapsed() < time {
            let mut nap = Nap::new(Duration::from_millis(10));
            nap.until(self, false, true);
            drop(nap.take());
        }
    }

    /// Reads what has come of the stream.
    pub(super) fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.flush();
        match or_nothing((&*self.stream).read(into)) {
            Ok(read) if read > 0 => Ok(read),
            nothing => self.trouble.take().map_or(nothing, Err),
        }
    }

    pub(crate) fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            let length = self.partial.first_chunk().map(|length| u32::from_le_bytes(*length) as usize);
            if length.is_some_and(|length| length > self.room) {
                return Err(ErrorKind::InvalidData.into());
            }
            let (missing, mut piece) = (4 + length.unwrap_or(0) - self.partial.len(), [0; STRANGERS_ROOM]);
            if missing == 0 {
                return Ok(Some(std::mem::take(&mut self.partial).split_off(4)));
            }
            match self.read(&mut piece[..missing.min(STRANGERS_ROOM)])? {
                0 => return Ok(None),
                read => self.partial.extend(&piece[..read]),
            }
        }
    }

    /// Lets its next news end a nap.
    pub(crate) fn watch(&self, nap: &mut Nap) {
        nap.until(self, true, !self.is_flushed());
    }
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
