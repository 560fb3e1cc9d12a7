/* The optional compiled reader: it reads the ordinary middle of a stream without entering Python.
 *
 * A plain read has a sound kernel stamp, and holds only whole HTTP chunks of whole events, each one `data: `
 * line after an optional `event: ` line. It leaves the HTTP and event parsers as it found them, so they need
 * not see it. Plain reads gather in their connection's inbox, and every other read is handed back untouched.
 * Nothing here knows what an event means. _reader.pyi describes the functions.
 */
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

/* An inbox is a bytearray: a Head, then for each event an Entry followed by its name and data, then spare room. */
typedef long long Nanoseconds;
typedef struct {
    Nanoseconds latest_ns, worst_lag_ns;
    long long kept_bytes, reads;
} Head;
typedef struct {
    Nanoseconds time_ns, lag_ns, recent_lag_ns;
} Stamp;
typedef struct {
    Stamp stamp;
    unsigned name_bytes, data_bytes;
} Entry;
typedef struct {
    const char *start, *end;
} Span;
#define SIZE(type) ((Py_ssize_t)sizeof(type))
#define READ_BYTES (1 << 16)

static Nanoseconds in_ns(struct timespec time) { return time.tv_sec * 1000000000LL + time.tv_nsec; }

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

/* Appends `item` and gives it up. Returns -1 with an exception set if that fails, or if `item` is NULL. */
static int append_new(PyObject *list, PyObject *item) {
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
}

/* Writes the entries of a read's events to `out`. Returns their size, or 0 if the read is not plain. */
static Py_ssize_t write_entries(Span rest, Stamp stamp, char *out) {
    char *at = out;
    for (Span body, data, blank; rest.start < rest.end;) {
        if (!take_chunk(&rest, &body)) return 0;
        while (body.start < body.end) {
            Span name = {body.start, body.start};
            take_line(&body, "event: ", &name);
            if (!take_line(&body, "data: ", &data) || !take_line(&body, "", &blank) || blank.start != blank.end)
                return 0;
            Entry entry = {stamp, name.end - name.start, data.end - data.start};
            at = mempcpy(at, &entry, sizeof entry);
            at = mempcpy(at, name.start, entry.name_bytes);
            at = mempcpy(at, data.start, entry.data_bytes);
        }
    }
    return at - out;
}

static int read_head(PyObject *inbox, Head *head) {
    if (PyByteArray_Check(inbox) && PyByteArray_Size(inbox) >= SIZE(Head)) {
        memcpy(head, PyByteArray_AsString(inbox), sizeof *head);
        if (head->kept_bytes >= 0 && head->kept_bytes <= PyByteArray_Size(inbox) - SIZE(Head)) return 0;
    }
    PyErr_SetString(PyExc_TypeError, "an inbox is a bytearray that begins with a head");
    return -1;
}

/* Reads once. Returns the bytes by which the inbox grew, or -1 on an exception. */
static Py_ssize_t read_one(int fd, PyObject *inbox, Nanoseconds offset_ns, Nanoseconds *lag_ns, PyObject *unusual) {
    /* The interpreter lock is held throughout. An event's framing has at least 8 bytes, and its Entry has 32. */
    static char bytes[READ_BYTES], entries[4 * READ_BYTES];
    Head head;
    if (read_head(inbox, &head) < 0) return -1;
    union {
        struct cmsghdr aligned;
        char room[64];
    } control;
    struct iovec vector = {bytes, sizeof bytes};
    struct msghdr message = {
        .msg_iov = &vector, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    Py_ssize_t size = recvmsg(fd, &message, MSG_DONTWAIT);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
    if (size <= 0) return append_new(unusual, Py_BuildValue("i(y[]iO)", fd, "", 0, Py_None));

    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    struct timespec stamp, now;
    if (!header || header->cmsg_len != CMSG_LEN(sizeof stamp))
        return append_new(unusual, Py_BuildValue("i(y#[]iO)", fd, bytes, size, 0, Py_None));
    memcpy(&stamp, CMSG_DATA(header), sizeof stamp);
    clock_gettime(CLOCK_MONOTONIC, &now);
    Nanoseconds time_ns = in_ns(stamp) - offset_ns, own_lag_ns = in_ns(now) - time_ns;
    Stamp times = {time_ns, own_lag_ns, own_lag_ns > *lag_ns ? own_lag_ns : *lag_ns};
    Py_ssize_t added = write_entries((Span){bytes, bytes + size}, times, entries);
    if (time_ns < head.latest_ns || own_lag_ns < 0 || !added)
        return append_new(unusual, Py_BuildValue("i(y#[(iiy#)]iO)", fd, bytes, size, header->cmsg_level,
                                                 header->cmsg_type, (const char *)&stamp,
                                                 (Py_ssize_t)sizeof stamp, 0, Py_None));

    *lag_ns = times.recent_lag_ns;
    Py_ssize_t used = SIZE(Head) + head.kept_bytes;
    /* Growing by a read at a time would copy the inbox for nearly every read. */
    if (used + added > PyByteArray_Size(inbox) && PyByteArray_Resize(inbox, 2 * (used + added)) < 0) return -1;
    head = (Head){time_ns, own_lag_ns > head.worst_lag_ns ? own_lag_ns : head.worst_lag_ns, head.kept_bytes + added,
                  head.reads + 1};
    char *kept = PyByteArray_AsString(inbox);
    memcpy(kept, &head, sizeof head);
    memcpy(kept + used, entries, added);
    return added;
}

static PyObject *read_ready(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *ready, *inboxes, *others, *unusual;
    Nanoseconds offset_ns, lag_ns;
    Py_ssize_t kept_bytes = 0;
    if (!PyArg_ParseTuple(arguments, "O!O!LLO!O!", &PyList_Type, &ready, &PyDict_Type, &inboxes, &offset_ns, &lag_ns,
                          &PyList_Type, &others, &PyList_Type, &unusual))
        return NULL;
    for (Py_ssize_t index = 0; index < PyList_Size(ready); index++) {
        PyObject *pair = PyList_GetItem(ready, index), *key = PyTuple_GetItem(pair, 0);
        PyObject *inbox = key ? PyDict_GetItemWithError(inboxes, key) : NULL;
        if (!inbox) {
            if (PyErr_Occurred() || PyList_Append(others, pair) < 0) return NULL;
            continue;
        }
        long fd = PyLong_AsLong(key);
        if (PyErr_Occurred()) return NULL;
        Py_ssize_t added = read_one((int)fd, inbox, offset_ns, &lag_ns, unusual);
        if (added < 0) return NULL;
        kept_bytes += added;
    }
    return Py_BuildValue("nL", kept_bytes, lag_ns);
}

/* Appends an inbox's events to three columns. */
static int fill_columns(PyObject *inbox, PyObject *names, PyObject *datas, PyObject *stamps) {
    Head head;
    if (read_head(inbox, &head) < 0) return -1;
    if (PyByteArray_Resize(stamps, head.kept_bytes) < 0) return -1; /* more than enough */
    const char *at = PyByteArray_AsString(inbox) + sizeof head, *end = at + head.kept_bytes;
    char *stamp = PyByteArray_AsString(stamps);
    for (Entry entry; end - at >= SIZE(Entry); at += entry.name_bytes + entry.data_bytes) {
        memcpy(&entry, at, sizeof entry);
        at += sizeof entry;
        if ((long long)entry.name_bytes + entry.data_bytes > end - at) {
            PyErr_SetString(PyExc_ValueError, "the inbox is damaged");
            return -1;
        }
        stamp = mempcpy(stamp, &entry.stamp, sizeof entry.stamp);
        if (append_new(names, PyBytes_FromStringAndSize(at, entry.name_bytes)) < 0 ||
            append_new(datas, PyBytes_FromStringAndSize(at + entry.name_bytes, entry.data_bytes)) < 0)
            return -1;
    }
    return PyByteArray_Resize(stamps, stamp - PyByteArray_AsString(stamps));
}

static PyObject *unpack(PyObject *Py_UNUSED(module), PyObject *inbox) {
    PyObject *found = Py_BuildValue("[][]N", PyByteArray_FromStringAndSize(NULL, 0));
    if (found &&
        fill_columns(inbox, PyTuple_GetItem(found, 0), PyTuple_GetItem(found, 1), PyTuple_GetItem(found, 2)) < 0)
        Py_CLEAR(found);
    return found;
}

static PyMethodDef functions[] = {
    {"read_ready", read_ready, METH_VARARGS, NULL},
    {"unpack", unpack, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_reader", .m_methods = functions};

PyMODINIT_FUNC PyInit__reader(void) { return PyModuleDef_Init(&definition); }
