"""Serves on HOST PORT inside a sandbox, and notes the head of each request in /tmp/seen."""
import base64, hashlib, http.server, os, socket, socketserver, sys, threading

asked_for_more = threading.Event()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = 'HTTP/1.1'

    def body(self):
        if 'Transfer-Encoding' not in self.headers:
            return self.rfile.read(int(self.headers.get('Content-Length', 0)))
        body = bytearray()
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def reply(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {'Content_Length': len(body), **headers}.items():
            self.send_header(name.replace('_', '-'), value)
        self.end_headers()
        self.wfile.write(b'' if self.command == 'HEAD' else body)

    def stream(self, *parts):
        self.close_connection = True
        self.wfile.write(b''.join(parts))

    def do_GET(self):
        with open('/tmp/seen', 'a') as seen:
            seen.write(f'{self.requestline}\n{self.headers}')
        path, body = self.path.split('?')[0], self.body()
        if path == '/raw':
            self.stream(body)
        elif path == '/echo':
            self.reply(body)
        elif path == '/away':
            self.reply(b'', 302, Location='/')
        elif path == '/events':
            self.stream(b'HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: one\n\n')
            asked_for_more.wait()
            self.stream(b'data: two\n\n')
        elif path == '/more':
            asked_for_more.set()
            self.reply(b'')
        elif path == '/socket':
            key = self.headers['Sec-WebSocket-Key'] + '258EAFA5-E914-47DA-95CA-C5AB0DC85B11'
            self.stream(b'HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: ',
                        base64.b64encode(hashlib.sha1(key.encode()).digest()), b'\r\n\r\n')
            size, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
            text = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.rfile.read(size)))
            self.stream(bytes([0x81, size]), text.upper())
        elif path == '/report':
            with open('/tmp/report', 'wb') as report:
                report.write(body)
            self.reply(b'')
        elif path == '/' and os.path.exists('/tmp/page.html'):
            self.reply(open('/tmp/page.html', 'rb').read(), Content_Type='text/html', Set_Cookie='own=1')
        else:
            self.reply(b'hello')

    do_HEAD = do_POST = do_GET


class Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6 if ':' in sys.argv[1] else socket.AF_INET
    allow_reuse_address = daemon_threads = True


server = Server((sys.argv[1], int(sys.argv[2])), Handler)
open('/tmp/seen', 'a').close()
open(f'/tmp/ready-{sys.argv[2]}', 'w').close()
server.serve_forever()
