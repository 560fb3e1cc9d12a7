/* The optional compiled reader: it reads a stream without entering Python, and keeps the reads in an inbox.
 *
 * A plain read looks like whole HTTP chunks of whole events, each one `data: ` line after an optional `event: `
 * line. Between two events it would leave the HTTP and event parsers as it found them, so they need not see it.
 * Python is told of every other read, which is called odd. A read without a sound kernel stamp is not kept, but
 * handed back. Nothing here knows what an event means. _reader.pyi describes the functions.
 */
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

typedef long long Nanoseconds;
/* An inbox keeps an Entry for each read, followed by the read's bytes. */
typedef struct {
    Nanoseconds time_ns, lag_ns, recent_lag_ns;
} Stamp;
typedef struct {
    Stamp stamp;
    int size, is_plain;
} Entry;
typedef struct {
    char *kept;
    Py_ssize_t used, room;
    Nanoseconds latest_ns;
    /* `early_reads` is how many more reads may hold the first token. */
    int early_reads, has_odd, is_open;
} Inbox;
/* The inboxes lie side by side in the order of their sockets' numbers. With thousands of streams, most of a read's
 * cost is in fetching memory, so it touches no Python object. */
typedef struct {
    Inbox *by_fd;
    int count;
    Nanoseconds favour_after_ns;
} Inboxes;
/* One call's reading. */
typedef struct {
    Nanoseconds offset_ns, lag_ns;
    Py_ssize_t kept_bytes;
    PyObject *odd, *unkept;
} Turn;
typedef struct {
    const char *start, *end;
} Span;
#define SIZE(type) ((Py_ssize_t)sizeof(type))
#define READ_BYTES (1 << 16)
/* The head may come by itself, and then an event that has no token. */
#define EARLY_READS 3
#define LAST_CHUNK "0\r\n\r\n"

static Nanoseconds in_ns(struct timespec time) { return time.tv_sec * 1000000000LL + time.tv_nsec; }

static Nanoseconds now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return in_ns(now);
}

/* If the next line of `rest` begins with `prefix`, moves past it and puts the remainder of it in `value`. */
static int take_line(Span *rest, const char *prefix, Span *value) {
    Py_ssize_t skipped = (Py_ssize_t)strlen(prefix);
    if (rest->end - rest->start <= skipped || memcmp(rest->start, prefix, skipped)) return 0;
    const char *start = rest->start + skipped, *feed = memchr(start, '\n', rest->end - start);
    if (!feed) return 0;
    const char *end = feed > start && feed[-1] == '\r' ? feed - 1 : feed;
    if (memchr(start, '\r', end - start)) return 0; /* which would end a line by itself */
    *value = (Span){start, end};
    rest->start = feed + 1;
    return 1;
}

/* If `rest` begins with a whole HTTP chunk other than the last, moves past it and puts its content in `body`. */
static int take_chunk(Span *rest, Span *body) {
    const char *at = rest->start;
    Py_ssize_t size = 0;
    for (; at < rest->end && at - rest->start < 6; at++) {
        int letter = *at | 0x20;
        if (*at >= '0' && *at <= '9') size = size * 16 + (*at - '0');
        else if (letter >= 'a' && letter <= 'f') size = size * 16 + (letter - 'a' + 10);
        else break;
    }
    if (!size || rest->end - at < size + 4 || memcmp(at, "\r\n", 2) || memcmp(at + 2 + size, "\r\n", 2)) return 0;
    *body = (Span){at + 2, at + 2 + size};
    rest->start = body->end + 2;
    return 1;
}

/* If the read has another event, moves past it. `body` is what is left of the current chunk. */
static int take_event(Span *rest, Span *body, Span *name, Span *data) {
    if (body->start == body->end && !take_chunk(rest, body)) return 0;
    Span after = *body, blank;
    *name = (Span){after.start, after.start};
    take_line(&after, "event: ", name);
    if (!take_line(&after, "data: ", data) || !take_line(&after, "", &blank) || blank.start != blank.end) return 0;
    *body = after;
    return 1;
}

/* The size of what follows the plain start of a read, or -1 if that start ends within a chunk. */
static Py_ssize_t odd_bytes(Span rest) {
    Span body = {NULL, NULL}, name, data;
    while (take_event(&rest, &body, &name, &data)) {}
    return body.start == body.end ? rest.end - rest.start : -1;
}

/* Appends `item` and gives it up. Returns -1 with an exception set if that fails, or if `item` is NULL. */
static int append_new(PyObject *list, PyObject *item) {
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
}

static void free_inboxes(PyObject *capsule) {
    Inboxes *all = PyCapsule_GetPointer(capsule, "inboxes");
    for (int fd = 0; fd < all->count; fd++) free(all->by_fd[fd].kept);
    free(all->by_fd);
    free(all);
}

static PyObject *new_inboxes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    Inboxes *all = calloc(1, sizeof *all);
    return all ? PyCapsule_New(all, "inboxes", free_inboxes) : PyErr_NoMemory();
}

/* A socket's inbox, which is made if need be. Returns NULL with an exception set if that fails. */
static Inbox *find_inbox(PyObject *capsule, int fd) {
    Inboxes *all = PyCapsule_GetPointer(capsule, "inboxes");
    if (!all) return NULL;
    if (fd < 0 || fd >= INT_MAX / 2) return (Inbox *)PyErr_Format(PyExc_ValueError, "%d is no socket's number", fd);
    if (fd >= all->count) {
        int count = 2 * fd + 1;
        Inbox *by_fd = realloc(all->by_fd, count * sizeof *by_fd);
        if (!by_fd) return (Inbox *)PyErr_NoMemory();
        memset(by_fd + all->count, 0, (count - all->count) * sizeof *by_fd);
        all->by_fd = by_fd;
        all->count = count;
    }
    return &all->by_fd[fd];
}

static PyObject *open_inbox(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    int fd;
    Nanoseconds latest_ns;
    Inbox *inbox = PyArg_ParseTuple(arguments, "OiL", &capsule, &fd, &latest_ns) ? find_inbox(capsule, fd) : NULL;
    if (!inbox) return NULL;
    inbox->is_open = 1;
    inbox->latest_ns = latest_ns;
    inbox->early_reads = EARLY_READS;
    Py_RETURN_NONE;
}

/* Appends each odd read by itself, and the plain ones between them together. */
static int append_rows(Span kept, PyObject *rows) {
    while (kept.start < kept.end) {
        const char *start = kept.start;
        Nanoseconds last_ns = 0, worst_lag_ns = 0;
        int count = 0, is_plain = 1;
        for (Entry entry; is_plain && kept.start < kept.end; count++) {
            memcpy(&entry, kept.start, sizeof entry);
            if (count && !entry.is_plain) break;
            is_plain = entry.is_plain;
            last_ns = entry.stamp.time_ns;
            if (entry.stamp.lag_ns > worst_lag_ns) worst_lag_ns = entry.stamp.lag_ns;
            kept.start += SIZE(Entry) + entry.size;
        }
        if (append_new(rows, Py_BuildValue("y#LLiO", start, kept.start - start, last_ns, worst_lag_ns, count,
                                           is_plain ? Py_True : Py_False)) < 0)
            return -1;
    }
    return 0;
}

static PyObject *empty_inbox(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    int fd, stays_open;
    Inbox *inbox = PyArg_ParseTuple(arguments, "Oip", &capsule, &fd, &stays_open) ? find_inbox(capsule, fd) : NULL;
    PyObject *rows = inbox ? PyList_New(0) : NULL;
    if (!rows) return NULL;
    inbox->is_open &= stays_open;
    if (inbox->used && append_rows((Span){inbox->kept, inbox->kept + inbox->used}, rows) < 0) Py_CLEAR(rows);
    if (inbox->room > READ_BYTES) { /* lest one burst hold its memory for ever */
        free(inbox->kept);
        inbox->kept = NULL;
        inbox->room = 0;
    }
    inbox->used = inbox->has_odd = 0;
    return rows;
}

static int keep(Inbox *inbox, Entry entry, const char *bytes, Turn *turn) {
    Py_ssize_t added = SIZE(Entry) + entry.size;
    if (inbox->used + added > inbox->room) {
        Py_ssize_t room = 2 * (inbox->used + added);
        char *kept = realloc(inbox->kept, room);
        if (!kept) return PyErr_NoMemory(), -1;
        inbox->kept = kept;
        inbox->room = room;
    }
    memcpy(mempcpy(inbox->kept + inbox->used, &entry, sizeof entry), bytes, entry.size);
    inbox->used += added;
    inbox->has_odd |= !entry.is_plain;
    inbox->early_reads -= inbox->early_reads > 0;
    inbox->latest_ns = entry.stamp.time_ns;
    turn->kept_bytes += added;
    turn->lag_ns = entry.stamp.recent_lag_ns;
    return 0;
}

/* Reads once. A read that is handed back closes the inbox. Returns -1 on an exception. */
static int read_one(int fd, Inbox *inbox, Turn *turn) {
    static char bytes[READ_BYTES]; /* The interpreter lock is held throughout. */
    for (Py_ssize_t at = inbox->used; at < inbox->room && at < inbox->used + 320; at += 64)
        __builtin_prefetch(inbox->kept + at, 1);
    union {
        struct cmsghdr aligned;
        char room[64];
    } control;
    struct iovec vector = {bytes, sizeof bytes};
    struct msghdr message = {
        .msg_iov = &vector, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    Py_ssize_t size = recvmsg(fd, &message, MSG_DONTWAIT);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return 0;

    struct cmsghdr *header = size > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    struct timespec stamp;
    if (!header || header->cmsg_len != CMSG_LEN(sizeof stamp)) {
        inbox->is_open = 0;
        return append_new(turn->unkept, Py_BuildValue("i(y#[]iO)", fd, bytes, size > 0 ? size : 0, 0, Py_None));
    }
    memcpy(&stamp, CMSG_DATA(header), sizeof stamp);
    Nanoseconds time_ns = in_ns(stamp) - turn->offset_ns, lag_ns = now_ns() - time_ns;
    if (time_ns < inbox->latest_ns || lag_ns < 0) {
        inbox->is_open = 0;
        return append_new(turn->unkept, Py_BuildValue("i(y#[(iiy#)]iO)", fd, bytes, size, header->cmsg_level,
                                                      header->cmsg_type, (const char *)&stamp, SIZE(stamp), 0, Py_None));
    }
    Py_ssize_t odd = odd_bytes((Span){bytes, bytes + size});
    int is_end = odd == SIZE(LAST_CHUNK) - 1 && !inbox->has_odd && !memcmp(bytes + size - odd, LAST_CHUNK, odd);
    Entry entry = {{time_ns, lag_ns, lag_ns > turn->lag_ns ? lag_ns : turn->lag_ns}, (int)size, !odd};
    if (keep(inbox, entry, bytes, turn) < 0) return -1;
    inbox->is_open = !is_end; /* Python must see whatever follows an end. */
    return odd ? append_new(turn->odd, Py_BuildValue("i(y#LO)", fd, bytes, size, time_ns, is_end ? Py_True : Py_False)) : 0;
}

/* Reads out of turn the sockets that may have a first token, which a second chunk would rob of its stamp. */
static int favour_early(Inboxes *all, Turn *turn) {
    Nanoseconds began_ns = now_ns();
    if (began_ns < all->favour_after_ns || !all->count) return 0;
    struct pollfd *early = malloc(all->count * sizeof *early);
    if (!early) return PyErr_NoMemory(), -1;
    int count = 0, status = 0;
    for (int fd = 0; fd < all->count; fd++)
        if (all->by_fd[fd].is_open && all->by_fd[fd].early_reads) early[count++] = (struct pollfd){fd, POLLIN, 0};
    poll(early, count, 0);
    /* Thousands may be queued at the server, so looking gets a tenth of the time at most. */
    all->favour_after_ns = began_ns + 10 * (now_ns() - began_ns);
    for (struct pollfd *each = early; each < early + count && !status; each++)
        if (each->revents) status = read_one(each->fd, &all->by_fd[each->fd], turn);
    free(early);
    return status;
}

static PyObject *read_ready(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *ready, *others;
    Turn turn = {0};
    int is_behind;
    if (!PyArg_ParseTuple(arguments, "OO!pLLO!O!O!", &capsule, &PyList_Type, &ready, &is_behind, &turn.offset_ns,
                          &turn.lag_ns, &PyList_Type, &others, &PyList_Type, &turn.odd, &PyList_Type, &turn.unkept))
        return NULL;
    Inboxes *all = PyCapsule_GetPointer(capsule, "inboxes");
    if (!all) return NULL;
    for (Py_ssize_t index = 0; index < PyList_Size(ready); index++) {
        PyObject *pair = PyList_GetItem(ready, index), *key = PyTuple_GetItem(pair, 0);
        long fd = key ? PyLong_AsLong(key) : -1;
        if (fd < 0 && PyErr_Occurred()) return NULL;
        int is_ours = fd >= 0 && fd < all->count && all->by_fd[fd].is_open;
        if ((is_ours ? read_one((int)fd, &all->by_fd[fd], &turn) : PyList_Append(others, pair)) < 0) return NULL;
    }
    if (is_behind && favour_early(all, &turn) < 0) return NULL;
    return Py_BuildValue("nL", turn.kept_bytes, turn.lag_ns);
}

/* Appends the events of an inbox's reads to three columns. */
static int fill_columns(Span kept, PyObject *names, PyObject *datas, PyObject *stamps) {
    Py_ssize_t used = 0, room = 0;
    for (Entry entry; kept.end - kept.start >= SIZE(Entry); kept.start += entry.size) {
        memcpy(&entry, kept.start, sizeof entry);
        kept.start += sizeof entry;
        if (entry.size < 0 || entry.size > kept.end - kept.start)
            return PyErr_SetString(PyExc_ValueError, "these are not an inbox's reads"), -1;
        Span rest = {kept.start, kept.start + entry.size}, body = {NULL, NULL}, name, data;
        while (take_event(&rest, &body, &name, &data)) {
            if (used == room && PyByteArray_Resize(stamps, room = 2 * room + 64 * SIZE(Stamp)) < 0) return -1;
            memcpy(PyByteArray_AsString(stamps) + used, &entry.stamp, sizeof entry.stamp);
            used += sizeof entry.stamp;
            if (append_new(names, PyBytes_FromStringAndSize(name.start, name.end - name.start)) < 0 ||
                append_new(datas, PyBytes_FromStringAndSize(data.start, data.end - data.start)) < 0)
                return -1;
        }
    }
    return PyByteArray_Resize(stamps, used);
}

static PyObject *unpack(PyObject *Py_UNUSED(module), PyObject *kept) {
    char *start;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(kept, &start, &size) < 0) return NULL;
    PyObject *found = Py_BuildValue("[][]N", PyByteArray_FromStringAndSize(NULL, 0));
    if (found && fill_columns((Span){start, start + size}, PyTuple_GetItem(found, 0), PyTuple_GetItem(found, 1),
                              PyTuple_GetItem(found, 2)) < 0)
        Py_CLEAR(found);
    return found;
}

static PyObject *source_checksum(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLongLong(SOURCE_CHECKSUM); /* which build_reader.py defines */
}

static PyMethodDef functions[] = {
    {"source_checksum", source_checksum, METH_NOARGS, NULL},
    {"new_inboxes", new_inboxes, METH_NOARGS, NULL},
    {"open_inbox", open_inbox, METH_VARARGS, NULL},
    {"empty_inbox", empty_inbox, METH_VARARGS, NULL},
    {"read_ready", read_ready, METH_VARARGS, NULL},
    {"unpack", unpack, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_reader", .m_methods = functions};

PyMODINIT_FUNC PyInit__reader(void) { return PyModuleDef_Init(&definition); }
