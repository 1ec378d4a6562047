//! The class `tutti.Communicator`.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tutti::{Config, Health, Source, Tag, UniqueId};
use tutti_base::sync::lock;

use crate::Any;
use crate::array::Loan;
use crate::calls::{Making, Reducing};
use crate::error::{bad_value, misuse, natural, raise};
use crate::request::{Answer, Status};
use crate::symmetric::Symmetric;
use crate::transfers::Transfers;
use crate::waiting::{has_handler_raised, wait};

/// One rank's handle on the others. All ranks make the same calls in the same order.
#[pyclass(frozen, module = "tutti")]
pub(crate) struct Communicator {
    /// None once it is closed. Each call holds it too.
    inner: Mutex<Option<Arc<tutti::Communicator>>>,
    /// None once it is closed, and nothing waits any more.
    health: Mutex<Option<Health>>,
    /// This rank's number.
    #[pyo3(get)]
    rank: usize,
    /// The number of ranks.
    #[pyo3(get)]
    size: usize,
}

/// A call's `stream`, and whether it is `blocking`.
type When<'a, 'py> = (Option<&'a Any<'py>>, bool);
/// A call's result, or its request.
type Answered = PyResult<Py<PyAny>>;

fn config(timeout: Option<f64>) -> PyResult<Config> {
    match timeout {
        None => Ok(Config::new()),
        Some(seconds) if seconds > 0.0 => {
            Ok(Config::new().timeout(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
        }
        Some(seconds) => Err(bad_value("timeout", format_args!("is {seconds}, and must be above zero"))),
    }
}

fn unique_id(bytes: &[u8]) -> PyResult<UniqueId> {
    let id = bytes.try_into().ok().and_then(|bytes| UniqueId::from_bytes(bytes).ok());
    id.ok_or_else(|| bad_value("id", "is not what `tutti.unique_id()` returned"))
}

impl From<tutti::Communicator> for Communicator {
    fn from(comm: tutti::Communicator) -> Self {
        Self::sharing(Arc::new(comm))
    }
}

impl Communicator {
    fn sharing(comm: Arc<tutti::Communicator>) -> Self {
        Self {
            rank: comm.rank(),
            size: comm.size(),
            health: Mutex::new(Some(comm.health())),
            inner: Mutex::new(Some(comm)),
        }
    }

    pub(crate) fn open(&self) -> PyResult<Arc<tutti::Communicator>> {
        lock(&self.inner).clone().ok_or_else(|| misuse("the communicator is closed"))
    }

    fn waiting<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&tutti::Communicator) -> tutti::Result<T> + Send,
    ) -> PyResult<T> {
        let comm = self.open()?;
        wait(py, move || call(&comm))
    }

    fn on_arrays<'py>(
        &self,
        py: Python<'py>,
        (stream, is_blocking): When<'_, 'py>,
        call: impl FnOnce(Making<'_, 'py>) -> Answered,
    ) -> Answered {
        let comm = self.open()?;
        call(Making {
            comm: &comm,
            py,
            loan: Loan::on(stream, comm.device())?,
            is_blocking,
            answer: Answer::None,
        })
    }

    fn selector(&self, py: Python<'_>, source: Option<i64>, tag: Option<i64>) -> PyResult<(Source, Tag)> {
        let making = Making {
            comm: &*self.open()?,
            py,
            loan: Loan::default(),
            is_blocking: true,
            answer: Answer::None,
        };
        making.selector("source", source, tag)
    }

    fn rooted<'py>(
        &self,
        py: Python<'py>,
        when: When<'_, 'py>,
        root: i64,
        call: impl FnOnce(Making<'_, 'py>, usize) -> Answered,
    ) -> Answered {
        self.on_arrays(py, when, |making| making.rank("root", root).and_then(|root| call(making, root)))
    }
}

#[pymethods]
#[expect(clippy::too_many_arguments, reason = "most are Python's keywords")]
impl Communicator {
    /// Joins the job that `tutti run`, torchrun, mpirun or srun started this process in.
    #[staticmethod]
    #[pyo3(signature = (*, timeout=None))]
    fn from_env(py: Python<'_>, timeout: Option<f64>) -> PyResult<Self> {
        let config = config(timeout)?;
        wait(py, || config.from_env()).map(Self::from)
    }

    /// Joins the job that an id from `tutti.unique_id()` names.
    #[staticmethod]
    #[pyo3(signature = (id, rank, size, *, timeout=None))]
    fn join(py: Python<'_>, id: &[u8], rank: i64, size: i64, timeout: Option<f64>) -> PyResult<Self> {
        let config = config(timeout)?;
        let id = unique_id(id)?;
        let rank = natural("rank", rank)?;
        let size = natural("size", size)?;
        wait(py, || config.join(&id, rank, size)).map(Self::from)
    }

    /// `join`, which asks `gives_up` about once a second while it waits. A yes aborts the set-up.
    #[staticmethod]
    fn _join_unless(
        py: Python<'_>,
        id: &[u8],
        rank: usize,
        size: usize,
        timeout: f64,
        gives_up: Py<PyAny>,
    ) -> PyResult<Self> {
        let config = config(Some(timeout))?;
        let id = unique_id(id)?;
        let (outcome, raised) = wait(py, || {
            let asked = Cell::new(Instant::now());
            let raised = RefCell::new(None);
            let ask = || {
                let answer = Python::attach(|py| gives_up.call0(py)?.is_truthy(py));
                asked.set(Instant::now());
                answer.map_err(|error| raised.replace(Some(error))).unwrap_or(true)
            };
            let outcome = config
                .join_unless(&id, rank, size, || asked.get().elapsed() > Duration::from_secs(1) && ask());
            Ok((outcome, raised.into_inner()))
        })?;
        raised.map_or_else(|| outcome.map(Self::from).map_err(raise), Err)
    }

    /// A `tutti_comm *` of the C API, which the caller must destroy.
    fn _handle(&self) -> PyResult<usize> {
        Ok(Arc::into_raw(self.open()?).expose_provenance())
    }

    /// Shares a live `tutti_comm *` of this module's C API.
    #[staticmethod]
    fn _from_handle(handle: usize) -> Self {
        let comm = std::ptr::with_exposed_provenance(handle);
        // SAFETY: only the backend calls this, while it holds the communicator.
        unsafe {
            Arc::increment_strong_count(comm);
            Self::sharing(Arc::from_raw(comm))
        }
    }

    /// Makes all ranks of a job within this process, to hand to threads.
    #[staticmethod]
    #[pyo3(signature = (size, *, timeout=None))]
    fn local(py: Python<'_>, size: i64, timeout: Option<f64>) -> PyResult<Vec<Self>> {
        let config = config(timeout)?;
        let size = natural("size", size)?;
        Ok(wait(py, || config.local(size))?.into_iter().map(Self::from).collect())
    }

    /// This rank's GPU, once it has one.
    #[getter]
    fn device(&self) -> PyResult<Option<usize>> {
        Ok(self.open()?.device())
    }

    /// How the latest call's data travelled: "inline", "staged" or "direct". For a GPU call, ask once it is over.
    #[getter]
    fn last_protocol(&self) -> PyResult<Option<String>> {
        Ok(self.open()?.last_route().map(|route| route.protocol.to_string()))
    }

    /// Gives this rank a GPU. All ranks call it together; otherwise the first call on GPU arrays does.
    fn attach(&self, py: Python<'_>, device: i64) -> PyResult<()> {
        let device = natural("device", device)?;
        self.waiting(py, |comm| comm.attach(device))
    }

    /// Combines all ranks' inputs into every rank's output, or in place.
    #[pyo3(signature = (input, output=None, *, op="sum", scale=None, stream=None, blocking=true))]
    fn all_reduce<'py>(
        &self,
        input: &Any<'py>,
        output: Option<&Any<'py>>,
        op: &str,
        scale: Option<&Any<'py>>,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.on_arrays(input.py(), (stream, blocking), |call| {
            call.reduce(input, output, (op, scale), Reducing::ToAll)
        })
    }

    /// Combines all ranks' inputs into the root's output, or into its input.
    #[pyo3(signature = (input, output=None, *, root, op="sum", scale=None, stream=None, blocking=true))]
    fn reduce<'py>(
        &self,
        input: &Any<'py>,
        output: Option<&Any<'py>>,
        root: i64,
        op: &str,
        scale: Option<&Any<'py>>,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.rooted(input.py(), (stream, blocking), root, |call, root| {
            call.reduce(input, output, (op, scale), Reducing::To(root))
        })
    }

    /// Copies the root's array to every other rank's.
    #[pyo3(signature = (data, *, root, stream=None, blocking=true))]
    fn broadcast<'py>(
        &self,
        data: &Any<'py>,
        root: i64,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.rooted(data.py(), (stream, blocking), root, |call, root| call.broadcast(data, root))
    }

    /// Lays all ranks' inputs end to end in every rank's output. `counts` has each rank's rows, if they differ.
    #[pyo3(signature = (input, output=None, *, counts=None, stream=None, blocking=true))]
    fn all_gather<'py>(
        &self,
        input: &Any<'py>,
        output: Option<&Any<'py>>,
        counts: Option<Vec<i64>>,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.on_arrays(input.py(), (stream, blocking), |call| call.all_gather(input, output, counts))
    }

    /// Combines shard `r` of all inputs into the output of rank `r`. `counts` has each shard's rows, if they differ.
    #[pyo3(signature = (input, output=None, *, op="sum", scale=None, counts=None, stream=None, blocking=true))]
    fn reduce_scatter<'py>(
        &self,
        input: &Any<'py>,
        output: Option<&Any<'py>>,
        op: &str,
        scale: Option<&Any<'py>>,
        counts: Option<Vec<i64>>,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.on_arrays(input.py(), (stream, blocking), |call| {
            call.reduce_scatter(input, output, (op, scale), counts)
        })
    }

    /// Lays all ranks' inputs end to end in the root's output. If their rows differ, all pass `counts`.
    #[pyo3(signature = (input, output=None, *, root, counts=None, stream=None, blocking=true))]
    fn gather<'py>(
        &self,
        input: &Any<'py>,
        output: Option<&Any<'py>>,
        root: i64,
        counts: Option<Vec<i64>>,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.rooted(input.py(), (stream, blocking), root, |call, root| {
            call.gather(input, output, root, counts)
        })
    }

    /// Copies shard `r` of the root's input to the output of rank `r`. If their rows differ, all pass `counts`.
    #[pyo3(signature = (input, output, *, root, counts=None, stream=None, blocking=true))]
    fn scatter<'py>(
        &self,
        input: Option<&Any<'py>>,
        output: &Any<'py>,
        root: i64,
        counts: Option<Vec<i64>>,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.rooted(output.py(), (stream, blocking), root, |call, root| {
            call.scatter(input, output, root, counts)
        })
    }

    /// Copies shard `r` of the input of rank `s` to shard `s` of the output of rank `r`. Counts are of rows.
    #[pyo3(signature = (input, output=None, *, send_counts=None, receive_counts=None, stream=None, blocking=true))]
    fn all_to_all<'py>(
        &self,
        input: &Any<'py>,
        output: Option<&Any<'py>>,
        send_counts: Option<Vec<i64>>,
        receive_counts: Option<Vec<i64>>,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.on_arrays(input.py(), (stream, blocking), |call| {
            call.all_to_all(input, output, [send_counts, receive_counts])
        })
    }

    /// An all-to-all that reads its counts from an array when it runs, and writes those that it received to another.
    #[pyo3(signature = (input, output, *, send_counts, receive_counts, stream=None, blocking=true))]
    fn all_to_all_counted<'py>(
        &self,
        input: &Any<'py>,
        output: &Any<'py>,
        send_counts: &Any<'py>,
        receive_counts: &Any<'py>,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.on_arrays(input.py(), (stream, blocking), |call| {
            call.all_to_all_counted(input, output, [send_counts, receive_counts])
        })
    }

    /// Combines the inputs of ranks 0 to `r` into the output of rank `r`, or in place.
    #[pyo3(signature = (input, output=None, *, op="sum", scale=None, stream=None, blocking=true))]
    fn scan<'py>(
        &self,
        input: &Any<'py>,
        output: Option<&Any<'py>>,
        op: &str,
        scale: Option<&Any<'py>>,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.on_arrays(input.py(), (stream, blocking), |call| {
            call.reduce(input, output, (op, scale), Reducing::Scan)
        })
    }

    /// Combines the inputs of the ranks below `r` into the output of rank `r`. That of rank 0 is left as it is.
    #[pyo3(signature = (input, output=None, *, op="sum", scale=None, stream=None, blocking=true))]
    fn exclusive_scan<'py>(
        &self,
        input: &Any<'py>,
        output: Option<&Any<'py>>,
        op: &str,
        scale: Option<&Any<'py>>,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.on_arrays(input.py(), (stream, blocking), |call| {
            call.reduce(input, output, (op, scale), Reducing::ExclusiveScan)
        })
    }

    /// Up to 64 KiB complete without their receive, unless the send is `synchronous`.
    #[pyo3(signature = (data, to, *, tag=0, synchronous=false, stream=None, blocking=true))]
    fn send<'py>(
        &self,
        data: Any<'py>,
        to: i64,
        tag: i64,
        synchronous: bool,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.on_arrays(data.py(), (stream, blocking), |call| {
            let send = Transfers {
                ends: &[(data, Some(to))],
                names: ["data", "to"],
                tag: Some(tag),
                is_special: synchronous,
            };
            call.transfer(send, Transfers::default())
        })
    }

    /// Takes the oldest message with this source and this tag, where None stands for any. With `up_to`, it may be shorter than `data`.
    /// On the host it returns a `Status`.
    #[pyo3(signature = (data, source=None, *, tag=Some(0), up_to=false, stream=None, blocking=true), text_signature = "($self, data, source=None, *, tag=0, up_to=False, stream=None, blocking=True)")]
    fn receive<'py>(
        &self,
        data: Any<'py>,
        source: Option<i64>,
        tag: Option<i64>,
        up_to: bool,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.on_arrays(data.py(), (stream, blocking), |call| {
            let receive =
                Transfers { ends: &[(data, source)], names: ["data", "source"], tag, is_special: up_to };
            call.transfer(Transfers::default(), receive)
        })
    }

    /// A send and a receive that progress together.
    #[pyo3(signature = (input, to, output, source, *, tag=0, stream=None, blocking=true))]
    fn send_receive<'py>(
        &self,
        input: Any<'py>,
        to: i64,
        output: Any<'py>,
        source: Option<i64>,
        tag: i64,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        self.on_arrays(input.py(), (stream, blocking), |call| {
            let send = Transfers {
                ends: &[(input, Some(to))],
                names: ["input", "to"],
                tag: Some(tag),
                is_special: false,
            };
            let receive = Transfers { ends: &[(output, source)], names: ["output", "source"], ..send };
            call.transfer(send, receive)
        })
    }

    /// Makes sends and receives together, each an array and a rank, so that they may wait for each other.
    #[pyo3(signature = (sends, receives, *, tag=0, stream=None, blocking=true))]
    fn exchange<'py>(
        &self,
        py: Python<'py>,
        sends: Vec<(Any<'py>, Option<i64>)>,
        receives: Vec<(Any<'py>, Option<i64>)>,
        tag: i64,
        stream: Option<&Any<'py>>,
        blocking: bool,
    ) -> Answered {
        let sends = Transfers { ends: &sends, names: ["sends"; 2], tag: Some(tag), is_special: false };
        let receives = Transfers { ends: &receives, names: ["receives"; 2], ..sends };
        self.on_arrays(py, (stream, blocking), |call| call.transfer(sends, receives))
    }

    /// The `Status` of the host message that a receive would take, which stays. Unless it is `blocking`, it returns None if there is none.
    #[pyo3(signature = (source=None, *, tag=None, blocking=true))]
    fn probe(
        &self,
        py: Python<'_>,
        source: Option<i64>,
        tag: Option<i64>,
        blocking: bool,
    ) -> PyResult<Option<Status>> {
        let (source, tag) = self.selector(py, source, tag)?;
        let status = self.waiting(py, |comm| {
            if blocking { comm.probe(source, tag).map(Some) } else { comm.try_probe(source, tag) }
        })?;
        Ok(status.map(Status::from))
    }

    /// Sends any object that can be pickled.
    #[pyo3(signature = (value, to, *, tag=0, blocking=true))]
    fn send_object(&self, value: &Any<'_>, to: i64, tag: i64, blocking: bool) -> Answered {
        self.send(
            value.py().import("pickle")?.call_method1("dumps", (value,))?,
            to,
            tag,
            false,
            None,
            blocking,
        )
    }

    /// Returns the next such object with this source and this tag.
    #[pyo3(signature = (source=None, *, tag=Some(0)), text_signature = "($self, source=None, *, tag=0)")]
    fn receive_object<'py>(
        &self,
        py: Python<'py>,
        source: Option<i64>,
        tag: Option<i64>,
    ) -> PyResult<Any<'py>> {
        let (source, tag) = self.selector(py, source, tag)?;
        let (bytes, _) = self.waiting(py, |comm| comm.receive_vec::<u8>(source, tag))?;
        py.import("pickle")?.call_method1("loads", (bytes,))
    }

    /// Returns the root's object.
    #[pyo3(signature = (value=None, *, root))]
    fn broadcast_object<'py>(
        this: &Bound<'py, Self>,
        value: Option<&Any<'py>>,
        root: i64,
    ) -> PyResult<Any<'py>> {
        crate::objects(this.py())?.call_method1("broadcast", (this, value, root))
    }

    /// Returns a list of all ranks' objects.
    fn all_gather_object<'py>(this: &Bound<'py, Self>, value: &Any<'py>) -> PyResult<Any<'py>> {
        crate::objects(this.py())?.call_method1("all_gather", (this, value))
    }

    /// Returns a list of all ranks' objects at the root, and None elsewhere.
    #[pyo3(signature = (value, *, root))]
    fn gather_object<'py>(this: &Bound<'py, Self>, value: &Any<'py>, root: i64) -> PyResult<Any<'py>> {
        crate::objects(this.py())?.call_method1("gather", (this, value, root))
    }

    /// Returns this rank's entry of the root's list.
    #[pyo3(signature = (values=None, *, root))]
    fn scatter_object<'py>(
        this: &Bound<'py, Self>,
        values: Option<&Any<'py>>,
        root: i64,
    ) -> PyResult<Any<'py>> {
        crate::objects(this.py())?.call_method1("scatter", (this, values, root))
    }

    /// Whether a rank has sent this one a host message that no receive has matched.
    fn has_send_from(&self, py: Python<'_>, rank: i64) -> PyResult<bool> {
        let rank = natural("rank", rank)?;
        self.waiting(py, |comm| Ok(comm.has_send_from(rank)))
    }

    /// Waits until every rank has called it. It does not wait for any stream.
    #[pyo3(signature = (*, blocking=true))]
    fn barrier(&self, py: Python<'_>, blocking: bool) -> Answered {
        self.on_arrays(py, (None, blocking), |call| call.make_together(&[tutti::raw::Call::barrier()]))
    }

    /// Allocates zeros on every rank, which all can reach. `gpu` asks for the memory of the attached GPU.
    #[pyo3(signature = (shape, dtype, *, gpu=false))]
    fn symmetric(&self, shape: &Any<'_>, dtype: &Any<'_>, gpu: bool) -> PyResult<Symmetric> {
        Symmetric::allocate(&*self.open()?, shape, dtype, gpu)
    }

    /// Makes a communicator of the ranks that pass the same colour, ordered by `key`. With `None`, this rank joins none.
    #[pyo3(signature = (colour, /, key=0))]
    fn split(&self, py: Python<'_>, colour: Option<i64>, key: i64) -> PyResult<Option<Self>> {
        Ok(self.waiting(py, |comm| comm.split(colour.map(i64::cast_unsigned), key))?.map(Self::from))
    }

    /// Makes an independent communicator of the same ranks.
    fn duplicate(&self, py: Python<'_>) -> PyResult<Self> {
        self.waiting(py, tutti::Communicator::duplicate).map(Self::from)
    }

    /// Makes a communicator of the ranks that are left, except those listed. Every rank that lives calls it.
    #[pyo3(signature = (without=None))]
    fn shrink(&self, py: Python<'_>, without: Option<Vec<i64>>) -> PyResult<Self> {
        let ranks = without
            .into_iter()
            .flatten()
            .map(|rank| natural("without", rank))
            .collect::<PyResult<Vec<_>>>()?;
        self.waiting(py, |comm| comm.shrink_without(&ranks)).map(Self::from)
    }

    /// Makes a communicator of these ranks and of new ones, which `join` by the id.
    fn grow(&self, py: Python<'_>, id: Option<&[u8]>, size: i64) -> PyResult<Self> {
        let id = id.map(unique_id).transpose()?;
        let size = natural("size", size)?;
        self.waiting(py, |comm| comm.grow(id.as_ref(), size)).map(Self::from)
    }

    /// The ranks that these had in the communicator that this was split, shrunk or grown from.
    #[getter]
    fn parent_ranks(&self) -> PyResult<Vec<usize>> {
        self.open().map(|comm| (0..).map_while(|rank| comm.parent_rank(rank)).collect())
    }

    /// Raises the communicator's error, if it has failed.
    fn check(&self) -> PyResult<()> {
        self.open()?.check().map_err(raise)
    }

    /// Waits for this rank's GPU calls outside graphs, and then checks.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.waiting(py, |comm| {
            while comm.check().is_ok() && !comm.is_idle_within(Duration::from_millis(50)) {
                if has_handler_raised() {
                    comm.abort();
                }
            }
            comm.synchronize()
        })
    }

    /// Fails the communicator on all ranks, which ends their waiting calls. It needs no peer.
    fn abort(&self) {
        lock(&self.health).iter().for_each(Health::abort);
    }

    /// Leaves, once the calls under way have ended. Peers that still need this rank get an error.
    fn close(&self, py: Python<'_>) {
        let Some(inner) = lock(&self.inner).take() else { return };
        // Otherwise another thread's call still has it, and an abort must be able to end that.
        if py.detach(|| Arc::into_inner(inner).map(drop)).is_some() {
            lock(&self.health).take();
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_outcome))]
    fn __exit__(&self, _outcome: &Bound<'_, PyTuple>) {
        self.close(_outcome.py());
    }

    fn __repr__(&self) -> String {
        format!("<tutti.Communicator, rank {} of {}>", self.rank, self.size)
    }
}
